#ifndef SHARDLINE_ZERO_OPTIMIZER_H_
#define SHARDLINE_ZERO_OPTIMIZER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/jobs.h"
#include "core/step_state.h"
#include "zero/buffer_table.h"
#include "zero/context.h"
#include "zero/gradient_shards.h"
#include "zero/weights.h"

namespace shardline {

// Parameters that are updated with the same settings.
struct ParamGroup {
  Hyperparameters hyper;
  std::vector<ParamId> params;
};

// The optimizer's state for this rank's shards, and the update. A parameter gets its state when
// it first needs it, so frozen and idle ones cost nothing.
class Optimizer {
 public:
  enum class State : uint8_t { kMaster, kFirstMoment, kSecondMoment };

  static absl::StatusOr<std::unique_ptr<Optimizer>> Create(const Context& context);

  // Collective. Fails unless all ranks pass the same groups.
  absl::Status CheckAgreement(std::span<const ParamGroup> groups) const;

  // Collective. Updates the parameters in `present`, or none if a gradient is not finite, and
  // publishes the weights. Waits for that decision, and not for the update.
  absl::StatusOr<StepState> Step(std::span<const ParamGroup> groups, const ParamSet& present,
                                 const GradientShards& gradients, Weights& weights);

  // This rank's shard of `state`, up to date on the compute stream. Only 16-bit weights have
  // masters.
  absl::StatusOr<Buffer> Shard(ParamId id, State state, const Weights& weights);

  // How often the parameter's moments have been updated. Both wait for the compute stream.
  absl::StatusOr<int64_t> Steps(ParamId id) const;
  absl::Status SetSteps(ParamId id, int64_t steps);

 private:
  explicit Optimizer(const Context& context);

  absl::Status EnsureState(const Hyperparameters& hyper, std::span<const ParamId> ids);
  void Decide(const GradientShards& gradients);

  const Context& context_;
  BufferTable masters_;
  BufferTable first_moments_;
  BufferTable second_moments_;
  Buffer steps_;    // An int64_t for each parameter.
  Buffer squares_;  // A double for each owner, and one for their total.
  Buffer state_;    // A StepState.
  Buffer host_state_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_OPTIMIZER_H_
