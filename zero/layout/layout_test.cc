#include "zero/layout/layout.h"

#include <cstdint>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "zero/layout/test_options.h"

namespace shardline {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

EngineOptions OverLink(const std::vector<int64_t>& sizes, double latency_seconds, double rate) {
  EngineOptions options = TestOptions(3, sizes);
  options.mutable_link()->set_latency_seconds(latency_seconds);
  options.mutable_link()->set_rate(rate);
  return options;
}

std::vector<size_t> WeightsPerUnit(const EngineOptions& options) {
  const Layout layout(options, 0, 2);
  std::vector<size_t> counts;
  for (const Unit& unit : layout.units()) counts.push_back(unit.params.size());
  return counts;
}

TEST(Layout, TheRootComesFirstAndAUnitsWeightsLieSideBySide) {
  EngineOptions options = TestOptions(3, {256, 512, 256, 256, 256});
  int index = 0;
  for (const int unit : {7, 7, -1, 0, 7}) options.mutable_params(index++)->set_unit(unit);
  const Layout layout(options, 0, 2);
  ASSERT_EQ(layout.units().size(), 3);
  EXPECT_TRUE(layout.units()[0].root);
  EXPECT_THAT(layout.units()[0].params, ElementsAre(P(2)));
  EXPECT_THAT(layout.units()[1].params, ElementsAre(P(0), P(1), P(4)));
  EXPECT_EQ(layout[P(4)].offset_in_unit, 4 * (256 + 512));
}

TEST(Layout, LaunchesGrowWithTheLinksLatencyAndRateWithoutACeiling) {
  const std::vector<int64_t> large(64, int64_t{1} << 28);
  const auto bytes = [&](double latency_seconds, double rate) {
    return Layout(OverLink(large, latency_seconds, rate), 0, 2).launch_bytes();
  };
  EXPECT_EQ(bytes(1e-5, 1e9), 1 << 17);
  EXPECT_EQ(bytes(16e-5, 1e9), 1 << 21);
  EXPECT_EQ(bytes(16e-5, 512e9), 1 << 30);
  EXPECT_EQ(bytes(1e9, 1e12), large[0] * 4 * 4);  // A sixteenth of the model.
}

TEST(Layout, SmallUnitsAreMergedWhereGathersCopy) {
  EngineOptions options = OverLink(std::vector<int64_t>(256, 256), 1e-6, 1e9);
  EXPECT_THAT(WeightsPerUnit(options), Each(8));
  options.set_prefetch_size(512);
  EXPECT_THAT(WeightsPerUnit(options), Each(2));
  options.set_share_memory(true);
  EXPECT_THAT(WeightsPerUnit(options), Each(1));
}

}  // namespace
}  // namespace shardline
