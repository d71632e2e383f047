#include "core/kernels/step_state.h"

#include <limits>
#include <string_view>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using ::testing::ElementsAre;

// The loss scale after each step of `steps`, where 'x' overflows and '.' does not.
std::vector<float> Scales(std::string_view steps, const StepRules& rules, StepState& state) {
  std::vector<float> scales;
  for (const char step : steps) {
    DecideStep(step == 'x' ? std::numeric_limits<double>::infinity() : 1, rules, state);
    EXPECT_EQ(state.skipped != 0, step == 'x');
    scales.push_back(state.loss_scale);
  }
  return scales;
}

TEST(DecideStep, UnscalesAndClips) {
  StepState state{.loss_scale = 4};
  DecideStep(40 * 40, {.max_norm = 0.5}, state);
  EXPECT_FLOAT_EQ(state.gradient_norm, 10);
  EXPECT_FLOAT_EQ(state.gradient_scale, 0.05F / 4);
  DecideStep(1, {.max_norm = 0.5}, state);
  EXPECT_FLOAT_EQ(state.gradient_scale, 0.25);
  DecideStep(1e6, {.max_norm = 0}, state);
  EXPECT_FLOAT_EQ(state.gradient_scale, 0.25);
}

TEST(DecideStep, DynamicScaleFallsAfterTheHysteresisAndGrowsAfterTheWindow) {
  StepState state{.loss_scale = 16, .hysteresis = 2};
  EXPECT_THAT(Scales("xxx...xx", {.dynamic_scale = true, .growth_window = 2}, state),
              ElementsAre(16, 8, 4, 4, 4, 8, 8, 4));
}

TEST(DecideStep, ConsecutiveHysteresisForgivesLoneOverflows) {
  StepState state{.loss_scale = 16, .hysteresis = 2};
  EXPECT_THAT(Scales("x.x.xx", {.dynamic_scale = true, .consecutive_hysteresis = true}, state),
              ElementsAre(16, 16, 16, 16, 16, 8));
}

TEST(DecideStep, CountsSkipsThatNoSmallerScaleCouldHelp) {
  StepState state{.loss_scale = 4, .hysteresis = 1};
  EXPECT_THAT(Scales("xxx", {.dynamic_scale = true, .min_scale = 2}, state), ElementsAre(2, 2, 2));
  EXPECT_EQ(state.futile_skips, 2);
  Scales(".x", {}, state);
  EXPECT_EQ(state.futile_skips, 1);
}

}  // namespace
}  // namespace shardline
