#include "zero/planner/prefetch_window.h"

#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::vector<int> Next(PrefetchWindow& window) {
  window.Advance();
  return window.Fill();
}

TEST(PrefetchWindowTest, StaysAFixedNumberOfUnitsAhead) {
  PrefetchWindow window({3, 1, 0, 2}, 2, std::vector<bool>(4));
  EXPECT_THAT(window.Fill(), ElementsAre(3, 1));
  EXPECT_THAT(Next(window), ElementsAre(0));
  EXPECT_TRUE(window.Contains(3));
  EXPECT_THAT(Next(window), ElementsAre(2));
  EXPECT_FALSE(window.Contains(3));
  EXPECT_THAT(Next(window), IsEmpty());
  EXPECT_EQ(window.remaining(), 1);
}

TEST(PrefetchWindowTest, FreeUnitsTakeNoRoom) {
  PrefetchWindow window({0, 1, 2, 3, 4}, 1, {false, true, true, false, false});
  EXPECT_THAT(window.Fill(), ElementsAre(0, 1, 2));
  EXPECT_THAT(Next(window), ElementsAre(3));
  EXPECT_THAT(Next(window), IsEmpty());
  EXPECT_THAT(Next(window), IsEmpty());
  EXPECT_THAT(Next(window), ElementsAre(4));
}

TEST(PrefetchWindowTest, WithoutPrefetchItHasOnlyTheUnitInUse) {
  PrefetchWindow window({0, 1}, 0, {false, true});
  EXPECT_THAT(window.Fill(), IsEmpty());
  EXPECT_THAT(Next(window), ElementsAre(0));
  EXPECT_THAT(Next(window), ElementsAre(1));
  EXPECT_FALSE(window.Contains(0));
}

TEST(PrefetchWindowTest, FindsOnlyWhatIsStillToCome) {
  PrefetchWindow window({0, 1, 2}, 1, std::vector<bool>(4));
  window.Fill();
  Next(window);
  EXPECT_EQ(window.StepsTo(2), 2);
  EXPECT_EQ(window.StepsTo(0), std::nullopt);
  EXPECT_EQ(window.StepsTo(3), std::nullopt);
}

}  // namespace
}  // namespace shardline
