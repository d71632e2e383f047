#ifndef SHARDLINE_ZERO_ENGINE_H_
#define SHARDLINE_ZERO_ENGINE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "comm/collective/group.h"
#include "core/device/buffer.h"
#include "core/device/device.h"
#include "core/kernels/step_state.h"
#include "zero/gradients/round_scheduler.h"
#include "zero/layout/layout.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/placement.h"
#include "zero/layout/sizes.h"
#include "zero/memory/budget.h"
#include "zero/memory/footprint.h"
#include "zero/memory/ledger.h"
#include "zero/optimizer/optimizer.h"
#include "zero/planner/order_learner.h"
#include "zero/profile/replanner.h"
#include "zero/profile/timeline.h"
#include "zero/profile/tracer.h"
#include "zero/state/activations.h"
#include "zero/state/context.h"
#include "zero/tiers/tiers.h"
#include "zero/weights/weights.h"

namespace shardline {

class CheckpointReader;
class SaveJob;
struct CheckpointStorage;
struct RestoreRequest;
struct SaveRequest;

// One rank of a model that is trained at any ZeRO stage.
//
// Buffers that go in or come out are ordered with the device's compute stream. All ranks must
// make the calls marked "collective" in the same order. After an error that involves another
// rank, the engine can only be destroyed. Not thread-safe.
class Engine {
 public:
  struct Peaks {
    int64_t gathered_bytes;
    int64_t waiting_gradient_bytes;
  };

  // Collective. A budget that cannot be met is an InvalidArgument error.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(EngineOptions options,
                                                        std::unique_ptr<Device> device, Group group,
                                                        OffloadResources resources = {});
  // Waits for a save or an update that is under way and, on a GPU, for the collectives that are
  // queued, since other ranks may need them. Elsewhere it then does as Abandon.
  ~Engine();
  // For a rank that gives up. Gives unfinished collectives a moment, then aborts them.
  void Abandon();

  const Layout& layout() const { return layout_; }
  Plan plan() const;
  Peaks peaks() const;
  const Ledger& ledger() const { return ledger_; }
  const Group& group() const { return group_; }
  // What the disk I/O has had to fall back on, each thing once.
  std::vector<std::string> TakeNotices() { return tiers_.TakeNotices(); }

  // Collective. Replaces `buffer` by the root's.
  absl::Status Broadcast(const Buffer& buffer, int root, const std::string& label);
  // Collective. Returns all ranks' host values, in rank order.
  absl::StatusOr<std::vector<int64_t>> ExchangeValues(const std::vector<int64_t>& own,
                                                      const std::string& label);
  // Collective. Takes a weight's first value from rank 0's `whole`, which overwrites the others'.
  // Call CommitWrites after the last.
  absl::Status SetInitialValue(ParamId id, const Buffer& whole);

  // Reading a weight. Gather starts to bring it in and holds it; Wait returns it, to be read and
  // not written; Release ends the hold. A whole weight's buffer never moves, and may be written.
  // Gathering a sharded weight is collective, unless memory is shared or the weight is pinned.
  absl::Status Gather(ParamId id);
  absl::StatusOr<Buffer> Wait(ParamId id);
  absl::Status Release(ParamId id);
  // Where a held weight will be, without waiting for it.
  absl::StatusOr<Buffer> Destination(ParamId id);

  // Collective where Gather is. Says that these uses come next, and starts on their gathers. The
  // plan's order comes first: once it has one, this does nothing.
  absl::Status Prefetch(const std::vector<ParamId>& ids);
  // Collective. Drops all gathered weights, and frees the kept ones until the next step.
  absl::Status DropGathered();
  // Brings this rank's shard of an offloaded weight to the device, or back, until the next plan.
  absl::Status MoveWeight(ParamId id, bool to_device);

  // Writing a weight, which all ranks must do alike. BeginWrite gathers it into a buffer that may
  // be written and that all reads use until the matching EndWrite. Neither may come during a hold.
  absl::StatusOr<Buffer> BeginWrite(ParamId id);
  absl::Status EndWrite(ParamId id, bool written);
  // Collective. Frees the copies that writes leave behind, as Step does, unless one is pinned.
  absl::Status CommitWrites();

  // Drops prefetched weights, and expects the uses of a forward pass next.
  void BeginForward();

  // `last` says that Step comes after this pass. If a pass is under way, it goes on. Collective
  // when EndBackward is.
  absl::Status BeginBackward(bool last);
  // Adds to the parameter's gradient. The engine keeps `gradient` for a while.
  absl::Status Reduce(ParamId id, const Buffer& gradient);
  // Collective, except at stages 0 and 1 for a pass that is not the last.
  absl::Status EndBackward();

  // Collective. Updates every parameter that got a gradient on any rank since the last step.
  // With offload, sharded weights are still being updated when it returns. What needs them waits,
  // and returns that update's error if it has one.
  absl::StatusOr<StepState> Step(std::span<const ParamGroup> groups);
  // Collective. The norm, the gradients' factor and the skip that Step would come to now.
  absl::StatusOr<StepState> PreviewStep();
  // For an optimizer of the caller's, between PreviewStep and a Step with kSubtract. The first two
  // give fp32 copies of this rank's elements or, collectively, of all. They are empty if there are
  // none, and the gradient also if no rank has one. The third replaces this rank's gradient, but
  // not its part in the norm.
  absl::StatusOr<Buffer> CopyGradient(ParamId id, bool whole);
  absl::StatusOr<Buffer> CopyMaster(ParamId id, bool whole);
  absl::Status SetSubtrahend(ParamId id, const Buffer& own);
  // Collective if a pass is under way. Forgets the gradients since the last step.
  absl::Status DiscardGradients();

  // Collective. Whole fp32 values. Gradients still carry the loss scale; the buffer is empty if
  // there is none.
  absl::StatusOr<Buffer> ReadGradient(ParamId id) { return CopyGradient(id, /*whole=*/true); }
  absl::Status WriteGradient(ParamId id, const Buffer& whole);
  absl::StatusOr<Buffer> ReadState(ParamId id, Optimizer::State state);
  absl::Status WriteState(ParamId id, Optimizer::State state, const Buffer& whole);
  absl::StatusOr<int64_t> ReadSteps(ParamId id);
  absl::Status WriteSteps(ParamId id, int64_t steps);

  // Collective, outside a backward pass. Saves weights, optimizer state and the loss scale, but no
  // gradients. Returns whether the save goes on in the background: then whatever would change
  // the state waits for it. A failure to save leaves the engine usable.
  absl::StatusOr<bool> Save(SaveRequest request);
  // Waits for a save in the background, and returns its error once, which is the same on all
  // ranks. Step and the other calls about checkpoints begin with it.
  absl::Status FinishSave();
  // Collective. As CheckpointReader::Find.
  absl::StatusOr<std::unique_ptr<CheckpointReader>> FindCheckpoint(
      const std::string& directory, const std::optional<std::string>& tag,
      CheckpointStorage storage);
  // Collective. Verifies the whole checkpoint, takes its values, and forgets the gradients.
  absl::Status Restore(CheckpointReader& reader, const RestoreRequest& request);
  // For the next backward pass. Not after StopTraining.
  float loss_scale() const { return optimizer_->step_state().loss_scale; }
  // Collective. Returns the first rank's error on all.
  absl::Status Agree(const absl::Status& own, const std::string& label);

  // Lets the planner see the caller's memory.
  void SetGauge(MemoryGauge gauge) { tracer_.SetGauge(std::move(gauge)); }
  // While a step is profiled, shows it a peak that falls between the engine's calls.
  void SampleMemory() { tracer_.Sample(); }
  // Null after StopTraining.
  Activations* activations() { return activations_.get(); }
  // The time for which it lives is not the caller's, in a trace.
  Tracer::Call Enter(std::string_view name) { return {tracer_, name}; }
  // Null without EngineOptions.planner, and after StopTraining.
  Replanner* replanner() { return replanner_.get(); }
  // Collective, between steps. Goes back to the first placement, and profiles again.
  absl::Status Replan();
  // What it holds now, and what it will in training, by the present plan and without activations.
  Footprint CurrentFootprint() const;
  Footprint PlannedFootprint() const;
  TimelineRecorder& timeline() { return *timeline_; }

  // Frees gradients and optimizer state. The weights can still be read and written. Returns the
  // last update's error, if no other call has.
  absl::Status StopTraining();

 private:
  // A lone rank has no reduce stream, and a gather stream only for offloaded weights. It does the
  // work of those that it lacks on the compute stream.
  struct Streams {
    std::unique_ptr<Stream> gather;
    std::unique_ptr<Stream> reduce;
    std::unique_ptr<Stream> copy;
  };

  Engine(EngineOptions options, std::unique_ptr<Device> device, Group group, Layout layout,
         Budget budget, Sizes sizes, Streams streams, OffloadResources resources);

  absl::Status Allocate();
  absl::Status FollowPlan();
  // After a step.
  absl::Status Adapt();
  absl::Status AwaitStreams();
  absl::Status ApplyPlacement(Placement placement);
  absl::Status MoveShards(const Placement& placement);
  absl::Status ArrangeWeights(const Placement& placement);
  absl::Status Flush();
  void Quiesce();
  absl::Status CheckId(ParamId id) const;
  absl::Status CheckHeld(ParamId id, bool held) const;
  absl::Status CheckSize(ParamId id, const Buffer& buffer, std::optional<DType> dtype) const;
  // Also waits for an update on the host.
  absl::Status CheckTraining();
  absl::Status FinishUpdate();
  // An fp32 copy of this rank's elements or, collectively, of all. `fill` writes the rank's own.
  absl::StatusOr<Buffer> CopyOut(ParamId id, const char* what, bool whole,
                                 absl::FunctionRef<absl::Status(const Buffer& own)> fill);
  absl::Status LoadState(ParamId id, Optimizer::State state, const Buffer& to);
  absl::Status RunOnGatherStream(Collective collective);
  // Before a change of weights or optimizer state.
  void AwaitSave();
  // Collective. Leaves every shard at rest and up to date.
  absl::Status SettleShards(const char* doing);
  // What the budget has left for a checkpoint, and how much of that staging may take.
  int64_t HostRoom() const;
  int64_t StagingBytes(int64_t wanted) const;

  const EngineOptions options_;
  const std::unique_ptr<Device> device_;
  Group group_;
  const Layout layout_;
  const Sizes sizes_;
  const Streams streams_;
  Ledger ledger_;
  Tiers tiers_;
  const Context context_;
  const std::shared_ptr<TimelineRecorder> timeline_ = std::make_shared<TimelineRecorder>();
  Tracer tracer_;
  Placement placement_;
  OrderLearner learner_;
  PerParam<int> holds_;
  bool has_trained_ = false;
  bool dropped_kept_ = false;
  std::unique_ptr<Weights> weights_;
  std::unique_ptr<RoundScheduler> round_scheduler_;
  std::unique_ptr<Optimizer> optimizer_;
  std::unique_ptr<Activations> activations_;
  std::unique_ptr<Replanner> replanner_;
  std::shared_ptr<SaveJob> save_job_;  // Shared only so that the type may be incomplete here.
  absl::Status unreported_save_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_ENGINE_H_
