#ifndef SHARDLINE_CORE_KERNELS_STEP_STATE_H_
#define SHARDLINE_CORE_KERNELS_STEP_STATE_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/kernels/host_device.h"

namespace shardline {

// How an update treats the gradient's norm and the loss scale.
struct StepRules {
  float max_norm = 0;  // 0 turns clipping off.
  bool dynamic_scale = false;
  float min_scale = 1;
  int32_t growth_window = 1000;
  int32_t hysteresis = 2;
  bool consecutive_hysteresis = false;
  double divisor = 1;  // What turns the gradients into their average.
};

// What one update decides for all parameters. It lives in device memory, so that the host need
// not wait between the last reduction and the update.
struct StepState {
  float loss_scale = 1;      // For the next backward pass.
  float gradient_norm = 0;   // Unscaled, before clipping.
  float gradient_scale = 1;  // Unscales and clips.
  int32_t skipped = 0;       // The gradient was not finite.
  int32_t good_steps = 0;    // Since the last skip.
  int32_t hysteresis = 0;    // Skips left before the loss scale drops.
  int32_t futile_skips = 0;  // Skips in a row with no smaller loss scale left to try.
  uint32_t steps = 0;        // Skipped ones too. It keys stochastic rounding.
};

// Advances `state`, given the sum of squares of the whole scaled gradient.
SHARDLINE_HOST_DEVICE void DecideStep(double squares, const StepRules& rules, StepState& state) {
  ++state.steps;
  const double scale = state.loss_scale * rules.divisor;
  const double norm = std::sqrt(squares) / scale;
  const double clip = rules.max_norm > 0 ? std::min(1.0, rules.max_norm / (norm + 1e-6)) : 1.0;
  state.gradient_norm = static_cast<float>(norm);
  state.gradient_scale = static_cast<float>(clip / scale);
  state.skipped = std::isfinite(squares) ? 0 : 1;

  if (state.skipped != 0) {
    state.good_steps = 0;
    if (!rules.dynamic_scale || state.loss_scale <= rules.min_scale) {
      ++state.futile_skips;
    } else if (state.hysteresis > 1) {
      --state.hysteresis;
    } else {
      state.loss_scale = std::max(state.loss_scale / 2, rules.min_scale);
    }
    return;
  }
  const bool grow =
      rules.dynamic_scale && state.good_steps > 0 && state.good_steps % rules.growth_window == 0;
  if (grow && std::isfinite(state.loss_scale * 2)) state.loss_scale *= 2;
  if (grow || rules.consecutive_hysteresis) state.hysteresis = rules.hysteresis;
  ++state.good_steps;
  state.futile_skips = 0;
}

}  // namespace shardline

#endif  // SHARDLINE_CORE_KERNELS_STEP_STATE_H_
