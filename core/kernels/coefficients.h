#ifndef SHARDLINE_CORE_KERNELS_COEFFICIENTS_H_
#define SHARDLINE_CORE_KERNELS_COEFFICIENTS_H_

#include <cmath>
#include <cstdint>

#include "core/kernels/host_device.h"
#include "core/kernels/jobs.h"

namespace shardline {

// The constants of one parameter's update at one step. The rules in update_rules.inc use them.
struct Coefficients {
  float gradient_scale;
  float decay;   // Adds the weight to the gradient.
  float shrink;  // Multiplies the weight.
  float rate;
  float momentum;  // SGD's momentum, or beta2.
  float intake;    // The gradient's share in the first moment.
  float intake2;   // Its square's share in the second, or its own in Lion's direction.
  float blend;     // The first moment's share in Lion's direction.
  float zero_sign;
  float unbias;
  float epsilon;
  uint32_t dither_key;
  bool assigns;
  bool is_lion;
  bool nesterov;
};

// Spreads the bits of a Dither's key, so that neighbouring keys have unrelated random numbers.
SHARDLINE_HOST_DEVICE uint32_t MixKey(uint64_t key) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;  // 2^64 over the golden ratio.
  key *= kOdd;
  return static_cast<uint32_t>((key ^ (key >> 32)) * kOdd >> 32);
}

// `step` counts from 1.
SHARDLINE_HOST_DEVICE Coefficients MakeCoefficients(const Hyperparameters& hyper,
                                                    float gradient_scale, int64_t step) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  Coefficients c = {};
  c.is_lion = hyper.algorithm == Algorithm::kLion;
  const bool decoupled = hyper.algorithm == Algorithm::kAdamW || c.is_lion;
  c.dither_key = MixKey(step);
  c.assigns = hyper.algorithm == Algorithm::kAssign;
  if (c.assigns) gradient_scale = 1;
  c.gradient_scale = hyper.maximize ? -gradient_scale : gradient_scale;
  c.decay = narrow(decoupled ? 0 : hyper.weight_decay);
  c.shrink = narrow(decoupled ? 1 - hyper.learning_rate * hyper.weight_decay : 1);
  c.rate = narrow(hyper.learning_rate);
  if (c.is_lion) {
    c.momentum = narrow(hyper.beta2);
    c.intake = narrow(1 - hyper.beta2);
    c.blend = narrow(hyper.beta1);
    c.intake2 = narrow(1 - hyper.beta1);
    c.zero_sign = hyper.zero_sign;
    return c;
  }
  if (!hyper.is_adam()) {
    c.nesterov = hyper.nesterov;
    c.momentum = narrow(hyper.momentum);
    c.intake = narrow(step == 1 ? 1 : 1 - hyper.dampening);
    return c;
  }
  const auto correction = [&](double beta) {
    return hyper.bias_correction ? 1 - std::pow(beta, static_cast<double>(step)) : 1;
  };
  c.rate = narrow(hyper.learning_rate / correction(hyper.beta1));
  c.momentum = narrow(hyper.beta2);
  c.intake = narrow(1 - hyper.beta1);
  c.intake2 = narrow(1 - hyper.beta2);
  c.unbias = narrow(1 / std::sqrt(correction(hyper.beta2)));
  c.epsilon = narrow(hyper.epsilon);
  return c;
}

}  // namespace shardline

#endif  // SHARDLINE_CORE_KERNELS_COEFFICIENTS_H_
