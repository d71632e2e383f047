#ifndef SHARDLINE_ZERO_ENGINE_PARTS_H_
#define SHARDLINE_ZERO_ENGINE_PARTS_H_

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "zero/gradients/round_scheduler.h"
#include "zero/optimizer/optimizer.h"
#include "zero/planner/order_learner.h"
#include "zero/profile/tracer.h"
#include "zero/save_job.h"
#include "zero/state/activations.h"
#include "zero/state/context.h"

namespace shardline {

// What an Engine and its facets work on, and the checks and waits that they have in common. Each
// member may refer to those above it, and is destroyed before them.
struct EngineParts {
  // A lone rank has no reduce stream, and a gather stream only for offloaded weights. It does the
  // work of those that it lacks on the compute stream. Without replicas, the reduce stream stands
  // for theirs.
  struct Streams {
    std::unique_ptr<Stream> gather;
    std::unique_ptr<Stream> reduce;
    std::unique_ptr<Stream> copy;
    std::unique_ptr<Stream> replicate;
  };

  // Collective. Checks the options, and fits the buffers to the budget. Allocate must follow.
  static absl::StatusOr<std::unique_ptr<EngineParts>> Create(EngineOptions options,
                                                             std::unique_ptr<Device> device,
                                                             Group group,
                                                             OffloadResources resources);
  // Collective. Opens the tiers, and creates the members from `weights` to `activations`.
  absl::Status Allocate();

  // These return InvalidArgument for an unknown parameter, and for a buffer that does not have
  // exactly its elements, in `dtype` or else its own.
  absl::Status CheckId(ParamId id) const;
  absl::Status CheckSize(ParamId id, const Buffer& buffer, std::optional<DType> dtype) const;
  // Fails after Engine::StopTraining, and after an error of the reduce stream. Otherwise it does as
  // AwaitUpdate, so it must come before each use of gradients or optimizer state.
  absl::Status CheckTraining();

  // Fails between Parking::FreeWholeWeights and AllocateWholeWeights: for all, or if `id` is whole.
  absl::Status CheckWholeWeights(std::optional<ParamId> id = std::nullopt) const;

  // Waits for an update on the host, and returns its error once.
  absl::Status AwaitUpdate();
  // Waits for a save in the background. It must come before each change of shards.
  void AwaitSave();
  // Waits for both, and then until no stream has work on a shard. No weight may be held.
  absl::Status AwaitIdle();

  // GatherScheduler's Begin, End and Abandon, if there is one. A backward pass that is under way
  // goes on.
  absl::Status BeginGathers(Phase phase);
  absl::Status EndGathers();
  void AbandonGathers();

  // As Engine::EndBackward.
  absl::Status EndBackward();
  // Collective. Ends the pass, and queues the reduction of all gradients that this rank still has.
  absl::Status FlushGradients();
  // Gives gathered weights the memory that `placement` wants. No weight may be held.
  absl::Status ResizeGatherMemory(const Placement& placement);
  // Takes the memory for gathers again, if Parking has freed it.
  absl::Status EnsureGatherMemory();
  // As Parking::Unpark.
  absl::Status Unpark();

  const EngineOptions options;
  const std::unique_ptr<Device> device;
  Ranges ranges;
  Group group;
  Subgroups subgroups;
  const Layout layout;
  const Sizes sizes;
  const Streams streams;
  Ledger ledger;
  Tiers tiers;
  const Context context;
  const std::shared_ptr<TimelineRecorder> timeline = std::make_shared<TimelineRecorder>();
  Tracer tracer;
  OrderLearner learner;
  std::unique_ptr<Weights> weights;
  // These three are null after Engine::StopTraining.
  std::unique_ptr<RoundScheduler> scheduler;
  std::unique_ptr<Optimizer> optimizer;
  std::unique_ptr<Activations> activations;
  std::unique_ptr<SaveJob> save;  // Null unless one is in the background.
  absl::Status save_status;       // Of the last such save, until it has been reported.
  bool lacks_gather_memory = false;

 private:
  EngineParts(EngineOptions given_options, std::unique_ptr<Device> given_device, Group given_group,
              Subgroups given_subgroups, Layout given_layout, Budget budget, Sizes given_sizes,
              Streams given_streams, OffloadResources resources);
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_ENGINE_PARTS_H_
