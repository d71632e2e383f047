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
  float momentum;  // SGD's momentum, or Adam's beta2.
  float intake;    // The gradient's share in the first moment.
  float intake2;   // Its square's share in the second.
  float unbias;
  float epsilon;
  bool assigns;
};

// `step` counts from 1.
SHARDLINE_HOST_DEVICE Coefficients MakeCoefficients(const Hyperparameters& hyper,
                                                    float gradient_scale, int64_t step) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  const bool decoupled = hyper.algorithm == Algorithm::kAdamW;
  Coefficients c = {};
  c.assigns = hyper.algorithm == Algorithm::kAssign;
  if (c.assigns) gradient_scale = 1;
  c.gradient_scale = hyper.maximize ? -gradient_scale : gradient_scale;
  c.decay = narrow(decoupled ? 0 : hyper.weight_decay);
  c.shrink = narrow(decoupled ? 1 - hyper.learning_rate * hyper.weight_decay : 1);
  if (!hyper.is_adam()) {
    c.rate = narrow(hyper.learning_rate);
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
