#ifndef SHARDLINE_ZERO_PLANNER_ORDER_LEARNER_H_
#define SHARDLINE_ZERO_PLANNER_ORDER_LEARNER_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/collective/channel.h"
#include "zero/layout/layout.h"
#include "zero/layout/param_id.h"
#include "zero/layout/plan.pb.h"

namespace shardline {

// Watches the order in which weights are used and gradients arrive, and keeps the plan in step
// with it. The first plan has no gathers, and reduces from the last parameter to the first.
class OrderLearner {
 public:
  // `pool_bytes` is how much may wait for its round.
  OrderLearner(const Layout& layout, int64_t pool_bytes);

  // Forgets the uses so far, so that a forward pass without a backward pass teaches nothing.
  void BeginForward() { uses_.clear(); }
  // These note a gather of a weight and the arrival of a gradient, in the caller's order.
  void RecordUse(ParamId id);
  void RecordGradient(ParamId id) { arrivals_.push_back(id); }
  // Makes the pass the one that Revise learns from.
  void EndBackward();

  // Collective. Returns whether the plan changed. Ranks that used weights in different orders
  // get no prefetch. The reduce order is learnt at the first call, and again whenever
  // `mispredicted`, which must be the same on all ranks.
  absl::StatusOr<bool> Revise(Channel& control, bool mispredicted);

  // The orders of gathers and reductions. Only Revise changes them.
  const Plan& plan() const { return plan_; }

 private:
  absl::Status ReviseReduceOrder(Channel& control);

  const Layout& layout_;
  const int64_t pool_bytes_;
  Plan plan_;
  bool revised_ = false;
  std::vector<int32_t> uses_;       // Since the forward pass began.
  std::vector<int32_t> last_uses_;  // Of the last whole forward and backward pass.
  std::vector<ParamId> arrivals_;
  // How far into a backward pass each gradient last arrived, from above 0 to 1. 0 is never.
  PerParam<float> progress_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNER_ORDER_LEARNER_H_
