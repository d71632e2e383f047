#include "zero/layout/rounds.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "zero/layout/test_options.h"

namespace shardline {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> Outline(const Layout& layout, int64_t max_width) {
  std::vector<std::string> lines;
  for (const Round& round : MakeRounds(layout, layout.ids(), max_width)) {
    lines.emplace_back();
    for (const Segment& s : round.segments) {
      absl::StrAppend(&lines.back(), layout[s.id].name, "[", s.begin, "+", s.length, "]@",
                      s.column);
    }
  }
  return lines;
}

TEST(Layout, CutsBetweenBlocksAndLeavesTheLastOwnersShort) {
  const Layout layout(TestOptions(1, {200, 35}), 2, 3);
  EXPECT_EQ(layout[P(0)].shard_numel, 128);
  EXPECT_EQ(layout.Owned(P(0), 0), 128);
  EXPECT_EQ(layout.Owned(P(0), 1), 72);
  EXPECT_EQ(layout.Owned(P(0)), 0);
  EXPECT_EQ(layout.Owned(P(1), 0), 35);
  EXPECT_EQ(Layout(TestOptions(0, {200}), 2, 3).Owned(P(0)), 200);
}

TEST(Layout, SmallParametersPersistUpToTheTotal) {
  EngineOptions options = TestOptions(3, {10, 11, 10, 10});
  options.set_persistence_threshold(10);
  options.set_persistence_total(25);
  EXPECT_THAT(Layout(options, 0, 2).IdsWhere(&Param::sharded, true), ElementsAre(P(1), P(3)));
  options.set_stage(2);
  EXPECT_THAT(Layout(options, 0, 2).IdsWhere(&Param::sharded, true), ElementsAre());
}

TEST(MakeRounds, WideParametersGoAloneAndSmallOnesJoinAroundThem) {
  EXPECT_THAT(Outline(Layout(TestOptions(2, {5, 384, 128, 1}), 0, 2), 128),
              ElementsAre("p1[0+128]@0", "p1[128+64]@0", "p0[0+64]@0p2[0+64]@64", "p3[0+64]@0"));
}

TEST(MakeRounds, DTypesNeverShareARound) {
  EngineOptions options = TestOptions(2, {1, 1, 1});
  options.mutable_params(1)->set_type(ParamSpec::BFLOAT16);
  EXPECT_THAT(Outline(Layout(options, 0, 2), 1024),
              ElementsAre("p1[0+64]@0", "p0[0+64]@0p2[0+64]@64"));
}

}  // namespace
}  // namespace shardline
