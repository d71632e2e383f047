#ifndef SHARDLINE_ZERO_OPTIMIZER_OPTIMIZER_H_
#define SHARDLINE_ZERO_OPTIMIZER_OPTIMIZER_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/kernels/jobs.h"
#include "core/kernels/step_state.h"
#include "zero/gradients/gradient_shards.h"
#include "zero/optimizer/host_update.h"
#include "zero/optimizer/optimizer_state.h"
#include "zero/state/context.h"
#include "zero/weights/weights.h"

namespace shardline {

// Parameters that are updated with the same settings.
struct ParamGroup {
  Hyperparameters hyper;
  std::vector<ParamId> params;
};

// Decides on a step, and updates this rank's shards: on the device, or on the host for those
// that are offloaded.
class Optimizer {
 public:
  using State = OptimizerState::Array;

  // Allocates the counters and, for offload, the staging buffers, and sets the first loss scale.
  // Masters and moments come with their first use. `context` must outlive the result.
  static absl::StatusOr<std::unique_ptr<Optimizer>> Create(const Context& context);

  // What a rank tells the others along with its part of the norm. That needs no exchange of its
  // own, since the host waits for the norm anyway.
  using Report = std::array<uint64_t, Sizes::kReportWords>;
  struct Decision {
    StepState state;
    std::vector<Report> reports;  // Of all ranks.
  };

  // The same on ranks that have the same groups.
  static uint64_t DigestOf(std::span<const ParamGroup> groups);

  // Collective. Waits for the norm, and returns what Apply would do. Changes nothing.
  absl::StatusOr<Decision> Decide(const GradientShards& gradients, const Report& report = {});
  // Collective among the ranks of all parts, right after Decide, which knows only this part's norm.
  // Returns the decision for the whole model, which Apply then follows.
  absl::StatusOr<StepState> DecideWithOtherParts(const std::string& label);

  // Collective, and right after Decide. Updates the parameters in `present`, or none if a gradient
  // is not finite, and publishes the weights. It does not wait for that. The host takes sharded
  // weights in the order of `uses`, so that a forward pass can follow close behind.
  absl::Status Apply(std::span<const ParamGroup> groups, const ParamSet& present,
                     const GradientShards& gradients, Weights& weights,
                     std::span<const ParamId> uses);

  // Whether Decide clips to the options' norm, as it does at first.
  void set_clips(bool clips) { clips_ = clips; }
  // What Decide and Apply multiply all gradients by, before anything else. It is 1 at first.
  void set_gradient_factor(double factor) { gradient_factor_ = factor; }
  // Replaces the options' `passes`, by which reproducible mode divides.
  void set_passes(int passes) { passes_ = passes; }

  // Waits for an update on the host. It must come between Apply and any use of gradients or state.
  absl::Status Finish();
  // Makes such an update end soon, and fail.
  void Cancel();

  // The masters, moments and step counts. Call Finish before using them.
  OptimizerState& state() { return arrays_; }

  // The last decision and the loss scale. It is valid between steps.
  const StepState& step_state() const { return *host_state_.as<StepState>(); }
  // Replaces that on the host and the device, between steps. Waits for the compute stream.
  absl::Status SetStepState(const StepState& state);

 private:
  struct Update {
    ParamId id;
    const Hyperparameters* hyper;
  };

  explicit Optimizer(const Context& context) : context_(context), arrays_(context) {}

  // The 8-byte words in which a rank sends the terms of its sum of squares, its report, and the sum
  // of the squares that do not count.
  int64_t row_words() const {
    return GradientShards::terms(context_.layout) + Sizes::kReportWords + 1;
  }
  // Where the terms of the sum over all ranks lie.
  double* sums() const { return rows_.as<double>() + context_.layout.world_size() * row_words(); }
  // Makes the decision from those, and waits for it and for the rows.
  absl::Status DecideFromSums();
  HostUpdate::Job MakeJob(const Update& update, const GradientShards& gradients,
                          const Weights& weights) const;
  // `steps` are the device's counts of all parameters.
  void UpdateOnDevice(std::span<const Update> updates, const GradientShards& gradients,
                      const Weights& weights, int64_t* steps);
  void UpdateInTiers(std::vector<Update> updates, const GradientShards& gradients, Weights& weights,
                     std::span<const ParamId> uses);

  const Context& context_;
  OptimizerState arrays_;
  Buffer rows_;   // Of each rank, and then the sums of the terms, and their total.
  Buffer state_;  // A StepState, and one for the last decision.
  Buffer host_state_;
  Buffer host_rows_;
  bool clips_ = true;
  double gradient_factor_ = 1;
  int passes_ = context_.options.passes();
  EventPtr unfinished_;
  std::unique_ptr<HostUpdate> host_update_;  // Last, so that its work ends before the rest goes.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_OPTIMIZER_OPTIMIZER_H_
