// Engine's methods that put plans into effect.

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "zero/engine.h"

namespace shardline {

Plan Engine::plan() const {
  Plan plan = learner_.plan();
  placement_.WriteTo(layout_, plan);
  return plan;
}

Footprint Engine::CurrentFootprint() const {
  const Placement home(layout_, 0);
  return {ledger_.held(),
          PredictFootprint(options_, layout_, sizes_, device_->is_host(), home).disk};
}

Footprint Engine::PlannedFootprint() const {
  return PredictFootprint(options_, layout_, sizes_, device_->is_host(), placement_);
}

absl::Status Engine::FollowPlan() {
  weights_->sharded().Follow(ToIds(learner_.plan().gather_order()));
  return round_scheduler_->Follow(ToIds(learner_.plan().reduce_order()), placement_.deferred);
}

absl::Status Engine::Prefetch(const std::vector<ParamId>& ids) {
  for (const ParamId id : ids) SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  // While a weight is pinned, one rank may be running alone.
  if (!learner_.plan().gather_order().empty() || weights_->AnyPinned()) return absl::OkStatus();
  const Tracer::Call call(tracer_, "prefetch");
  std::vector<ParamId> order = ids;
  std::erase_if(order, [&](ParamId id) { return !weights_->NeedsGather(id); });
  weights_->sharded().Follow(std::move(order));
  weights_->sharded().Prefetch();
  return absl::OkStatus();
}

absl::Status Engine::ArrangeWeights(const Placement& placement) {
  weights_->sharded().Vacate(placement);
  return weights_->sharded().Arrange(placement);
}

absl::Status Engine::DropGathered() {
  for (const ParamId id : layout_.ids()) SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  dropped_kept_ = true;
  return ArrangeWeights(Replanner::FirstPlacement(context_));
}

absl::Status Engine::MoveWeight(ParamId id, bool to_device) {
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  if (!layout_[id].sharded || layout_.weight_tier() == Tier::DEVICE) {
    if (to_device) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("'", layout_[id].name,
                     "' has no place outside the device: it needs offload_param, and a "
                     "size above the persistence threshold"));
  }
  AwaitSave();
  SHARDLINE_RETURN_IF_ERROR(FinishUpdate());
  context_.compute.WaitFor(context_.gather);
  placement_.weights[id] = to_device ? Tier::DEVICE : layout_.weight_tier();
  return weights_->sharded().Move(id, placement_.weights[id]);
}

absl::Status Engine::AwaitStreams() {
  for (const ParamId id : layout_.ids()) SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  AwaitSave();
  SHARDLINE_RETURN_IF_ERROR(FinishUpdate());
  context_.compute.WaitFor(context_.gather);
  round_scheduler_->shards().Finish(context_.compute);
  return context_.compute.Synchronize();
}

absl::Status Engine::Adapt() {
  if (replanner_ == nullptr) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(const bool due, replanner_->IsDue());
  if (!due) {
    return std::exchange(dropped_kept_, false) ? ArrangeWeights(placement_) : absl::OkStatus();
  }
  SHARDLINE_RETURN_IF_ERROR(AwaitStreams());
  TierSamples samples;
  for (const ParamId id : layout_.ids()) {
    const auto offer = [](Location& sample, const Location& other) {
      if (other && other.tier != Tier::DEVICE && other.bytes > sample.bytes) sample = other;
    };
    offer(samples.weights, weights_->Shard(id));
    offer(samples.state, round_scheduler_->shards()[id]);
  }
  SHARDLINE_ASSIGN_OR_RETURN(Placement placement, replanner_->Decide(samples));
  return ApplyPlacement(std::move(placement));
}

absl::Status Engine::Replan() {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  if (replanner_ == nullptr) return absl::FailedPreconditionError("the engine has no planner");
  if (round_scheduler_->in_pass() || !round_scheduler_->present().empty()) {
    return absl::FailedPreconditionError("plans can change only between accumulation windows");
  }
  SHARDLINE_RETURN_IF_ERROR(context_.group.control->Run({.label = "the reset of the plan"}));
  SHARDLINE_RETURN_IF_ERROR(AwaitStreams());
  replanner_->Restart();
  return ApplyPlacement(Replanner::FirstPlacement(context_));
}

// Each shard goes by way of its home, which has room for it. On a direct way the host could be
// asked for memory that another shard has yet to leave.
absl::Status Engine::MoveShards(const Placement& placement) {
  const Placement home(layout_, 0);
  for (const Placement* to : {&home, &placement}) {
    for (const ParamId id : layout_.ids()) {
      if (layout_[id].sharded && placement.weights[id] != placement_.weights[id]) {
        SHARDLINE_RETURN_IF_ERROR(weights_->sharded().Move(id, to->weights[id]));
      }
      if (placement.state[id] == placement_.state[id]) continue;
      SHARDLINE_RETURN_IF_ERROR(round_scheduler_->shards().Move(id, to->state[id]));
      SHARDLINE_RETURN_IF_ERROR(optimizer_->state().Move(id, to->state[id]));
    }
  }
  return absl::OkStatus();
}

// Memory is given back before any is taken. The other ranks cannot go on without this one.
absl::Status Engine::ApplyPlacement(Placement placement) {
  const auto place = [&]() -> absl::Status {
    weights_->sharded().Vacate(placement);
    round_scheduler_->Vacate(placement.deferred);
    SHARDLINE_RETURN_IF_ERROR(MoveShards(placement));
    dropped_kept_ = false;
    SHARDLINE_RETURN_IF_ERROR(weights_->sharded().Arrange(placement));
    activations_->SetQuota(placement.offloaded_activations);
    placement_ = std::move(placement);
    return FollowPlan();
  };
  const absl::Status status = place();
  if (!status.ok()) group_.fail(status);
  return status;
}

}  // namespace shardline
