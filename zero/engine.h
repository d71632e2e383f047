#ifndef SHARDLINE_ZERO_ENGINE_H_
#define SHARDLINE_ZERO_ENGINE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "zero/checkpoints.h"
#include "zero/engine_group.h"
#include "zero/engine_parts.h"
#include "zero/parking.h"
#include "zero/planning.h"
#include "zero/value_access.h"
#include "zero/weight_access.h"

namespace shardline {

// One rank of a model that is trained at any ZeRO stage. The engine keeps the weights, gradients
// and optimizer state, and the caller computes. A training step is:
//
//   for each micro-batch:
//     BeginForward()
//     for each use of a weight:  weights().Acquire(id), compute, weights().Release(id)
//     BeginBackward(last)
//     the same for each use, and Reduce(id, gradient) for each gradient
//     EndBackward()
//   Step(groups)
//
// The passes between two steps are an accumulation window. These rules hold for the engine and for
// its facets, which live as long as it does:
//
// - All ranks must make the calls marked "collective" in the same order. Ranks that do not, or
//   that die or stall, give the others an error that names them.
// - Where a mesh has several parts, "all ranks" are the data ranks of this rank's part. Only Step,
//   ValueAccess::PreviewStep and the checkpoints involve the other parts.
// - Buffers that go in or come out are in the device's memory, and are ordered with its compute
//   stream. Most calls only queue work, so an error of that work may come from a later call.
// - After an error that involves another rank, the engine can only be destroyed.
// - Any thread may call, but only one at a time.
class Engine {
 public:
  // Collective. `options` must be the same on all ranks, but for directories. The weights have no
  // values until weights().SetInitialValue. Options that do not fit together, and a budget that
  // cannot be met, are InvalidArgument errors.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(EngineOptions options,
                                                        std::unique_ptr<Device> device, Group group,
                                                        OffloadResources resources = {});

  // Waits for a save or an update that is under way and, on a GPU, for the collectives that are
  // queued, since other ranks may need them. Elsewhere it then does as Abandon.
  ~Engine();

  // Collective where gathers are. Starts a forward pass of training, which lasts until
  // weights().EndCall, or else until the next pass or step. In it and in a backward pass, ranks may
  // use different weights, as far as weights/gather_scheduler.h allows.
  absl::Status BeginForward();

  // Starts a backward pass. `last` says that Step follows it. If a pass is under way, that one goes
  // on. Collective when EndBackward is.
  absl::Status BeginBackward(bool last);

  // Adds `gradient`, which has the parameter's dtype and all of its elements, to the parameter's
  // gradient. Needs a backward pass. Gradients may come in any order or not at all, differently on
  // each rank, and outside reproducible mode more than once. The engine keeps the buffer until it
  // has been sent, so the caller must not write to it again.
  absl::Status Reduce(ParamId id, const Buffer& gradient);

  // Ends the backward pass, if there is one, and queues the reduction of the gradients that still
  // wait. Collective, except at stages 0 and 1 for a pass that is not the last.
  absl::Status EndBackward();

  // Collective. Ends the window: updates each parameter of `groups` that got a gradient on any
  // rank, or none if a gradient is not finite, and forgets the gradients. `groups` must be the same
  // on all ranks. None of their weights may be held, and no write may be open.
  //
  // Waits for the gradient's norm and the decision to skip, which it returns, but not for the
  // update. Calls that need an updated weight wait for it, and return its error if it has one.
  absl::StatusOr<StepState> Step(std::span<const ParamGroup> groups);

  // The same, with a check of the caller's that needs no exchange of its own. If any rank
  // `objects`, or the ranks' `digest`s differ, it returns nothing on all ranks, and the window
  // stays open. With `keep`, the next window starts from these gradients, unless they are
  // discarded first.
  absl::StatusOr<std::optional<StepState>> StepIfAgreed(std::span<const ParamGroup> groups,
                                                        bool objects, uint64_t digest,
                                                        bool keep = false);

  // Ends the window without an update. Collective if a backward pass is under way. It does not
  // wait for the last update.
  absl::Status DiscardGradients();

  // Waits for the last update, and returns its error if no other call has.
  absl::Status FinishUpdate();

  // Frees gradients and optimizer state. The weights can still be read and written, and the calls
  // that train fail from now on. Returns what FinishUpdate would.
  absl::Status StopTraining();

  // Waits for the work that is under way, as the destructor does.
  void Quiesce();

  // For a rank that gives up. Cancels an update on the host, gives the queued collectives two
  // seconds to end, and aborts them if they do not. Returns when the streams are idle.
  void Abandon();

  // Returns a sentence for each fallback of the disk I/O that no earlier call has returned.
  std::vector<std::string> TakeNotices() { return parts_->tiers.TakeNotices(); }

  // The factor for the loss of the next backward pass. Not after StopTraining.
  float loss_scale() const { return parts_->optimizer->step_state().loss_scale; }
  const Layout& layout() const { return parts_->layout; }

  // The facets. Each has its contract in its own header.
  WeightAccess& weights() { return weights_; }
  ValueAccess& values() { return values_; }
  Checkpoints& checkpoints() { return checkpoints_; }
  Planning& planning() { return planning_; }
  Parking& parking() { return parking_; }
  EngineGroup& group() { return group_; }
  // Null after StopTraining.
  Activations* activations() { return parts_->activations.get(); }

 private:
  explicit Engine(std::unique_ptr<EngineParts> parts) : parts_(std::move(parts)) {}

  // Waits for the streams, and fails the group if that takes longer than `grace`.
  void AbortAfter(absl::Duration grace);
  absl::Status CheckGroups(std::span<const ParamGroup> groups) const;

  const std::unique_ptr<EngineParts> parts_;
  EngineGroup group_{parts_->context};
  WeightAccess weights_{*parts_, group_};
  ValueAccess values_{*parts_, group_};
  Planning planning_{*parts_, weights_};
  Checkpoints checkpoints_{*parts_, weights_, planning_};
  Parking parking_{*parts_, weights_, planning_};
  bool has_trained_ = false;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_ENGINE_H_
