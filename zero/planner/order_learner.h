#ifndef SHARDLINE_ZERO_PLANNER_ORDER_LEARNER_H_
#define SHARDLINE_ZERO_PLANNER_ORDER_LEARNER_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/collective/channel.h"
#include "zero/layout/layout.h"
#include "zero/layout/param_id.h"

namespace shardline {

// Watches the order in which gradients arrive, and keeps the order of the rounds in step with it.
// That starts from the last parameter, and goes to the first.
class OrderLearner {
 public:
  // `pool_bytes` is how much may wait for its round.
  OrderLearner(const Layout& layout, int64_t pool_bytes);

  // Notes the arrival of a gradient, in the caller's order.
  void RecordGradient(ParamId id) { arrivals_.push_back(id); }
  // Makes the pass the one that Revise learns from.
  void EndBackward();

  // Learns the order at the first call, and again whenever `mispredicted`, which must be the same
  // on all ranks. Only then is it collective. Returns whether it has.
  absl::StatusOr<bool> Revise(Channel& control, bool mispredicted);

  // Only Revise changes it.
  const std::vector<ParamId>& order() const { return order_; }

 private:
  const Layout& layout_;
  const int64_t pool_bytes_;
  std::vector<ParamId> order_;
  bool revised_ = false;
  std::vector<ParamId> arrivals_;
  // How far into a backward pass each gradient last arrived, from above 0 to 1. 0 is never.
  PerParam<float> progress_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNER_ORDER_LEARNER_H_
