#include "zero/planner/prefetch_window.h"

#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "zero/layout/test_options.h"

namespace shardline {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class PrefetchWindowTest : public testing::Test {
 protected:
  PrefetchWindowTest() {
    window_.SetOrder({P(0), P(1), P(2), P(3), P(3), P(2), P(1), P(0)}, 25,
                     ParamSet(layout_.size()));
  }

  std::vector<ParamId> Fill() {
    std::vector<ParamId> added;
    for (auto next = window_.Next(); next.has_value(); next = window_.Next()) {
      added.push_back(*next);
      window_.Extend();
    }
    return added;
  }

  Layout layout_{TestOptions(3, {10, 10, 10, 10, 10}), 0, 2};
  PrefetchWindow window_{layout_};
};

TEST_F(PrefetchWindowTest, SlidesAndKeepsWhatIsSoonUsedAgain) {
  window_.Use(P(0));
  EXPECT_THAT(Fill(), ElementsAre(P(1), P(2)));
  EXPECT_THAT(window_.Use(P(1)), ElementsAre(P(1)));
  EXPECT_THAT(Fill(), ElementsAre(P(3), P(3), P(2)));
  EXPECT_THAT(window_.Use(P(2)), IsEmpty());
  EXPECT_TRUE(window_.Contains(P(2)));
}

TEST_F(PrefetchWindowTest, FindsItsPlaceAfterSkippedAndUnplannedUses) {
  window_.Use(P(0));
  Fill();
  EXPECT_THAT(window_.Use(P(4)), IsEmpty());
  EXPECT_THAT(window_.Use(P(3)), ElementsAre(P(1), P(2)));
  EXPECT_THAT(Fill(), ElementsAre(P(3), P(2)));
  EXPECT_THAT(window_.Rewind(), ElementsAre(P(3), P(2)));
  EXPECT_THAT(Fill(), ElementsAre(P(0), P(1)));
}

TEST_F(PrefetchWindowTest, GrowsAgainOnlyAsUsesFollowTheOrder) {
  window_.Use(P(2));
  EXPECT_THAT(Fill(), IsEmpty());
  window_.Use(P(3));
  EXPECT_THAT(Fill(), ElementsAre(P(3)));
  window_.Use(P(3));
  EXPECT_THAT(Fill(), ElementsAre(P(2), P(1)));
  EXPECT_THAT(window_.Use(P(0)), ElementsAre(P(2), P(1)));
  window_.Use(P(1));
  EXPECT_THAT(Fill(), IsEmpty());
  window_.Rewind();
  EXPECT_THAT(Fill(), ElementsAre(P(0), P(1)));
}

}  // namespace
}  // namespace shardline
