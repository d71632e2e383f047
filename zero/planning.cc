#include "zero/planning.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {

Planning::Planning(EngineParts& parts, WeightAccess& weights)
    : parts_(parts), weights_(weights), placement_(Replanner::FirstPlacement(parts.context)) {
  if (parts.options.has_planner())
    replanner_ = std::make_unique<Replanner>(parts.context, parts.tracer);
}

void Planning::Stop() {
  replanner_.reset();
  parts_.tracer.SetProfiling(false);
  if (!placement_.kept.empty()) DropGathered().IgnoreError();  // Held weights keep their memory.
}

Plan Planning::plan() const {
  Plan plan;
  for (const ParamId id : GatherOrder(/*with_root=*/false)) {
    plan.add_gather_order(static_cast<int32_t>(id));
  }
  for (const ParamId id : parts_.learner.order()) plan.add_reduce_order(static_cast<int32_t>(id));
  placement_.WriteTo(layout_, plan);
  return plan;
}

bool Planning::exceeds_limits() const {
  if (replanner_ == nullptr || !replanner_->settled()) return false;
  const std::optional<Forecast>& forecast = replanner_->forecast();
  return forecast.has_value() && !forecast->fits();
}

Footprint Planning::Predict(const Placement& placement) const {
  return PredictFootprint(parts_.options, layout_, parts_.sizes, parts_.device->is_host(),
                          placement);
}

Footprint Planning::CurrentFootprint() const {
  return {parts_.ledger.held(), Predict(Placement(layout_, 0)).disk};
}

Footprint Planning::PlannedFootprint() const { return Predict(placement_); }

int64_t Planning::SpareHostBytes() const {
  if (!parts_.device->is_host()) return parts_.ledger.Headroom(Memory::kHost);
  const int64_t spare = parts_.ledger.Headroom(Memory::kDevice);
  if (replanner_ == nullptr) return spare;
  const std::optional<Forecast>& forecast = replanner_->forecast();
  if (!forecast.has_value()) return spare;
  int64_t planned = 0;
  for (const MemoryUse& use : forecast->memory()) {
    if (use.tier() == Tier::DEVICE) planned += use.bytes();
  }
  return std::min(spare, parts_.options.planner().limit().device() - planned);
}

Planning::Peaks Planning::peaks() const {
  return {parts_.weights->sharded().peak_gathered_bytes(),
          parts_.scheduler == nullptr ? 0 : parts_.scheduler->peak_waiting_bytes()};
}

void Planning::MarkAtypicalStep() {
  if (replanner_ != nullptr) replanner_->MarkAtypicalStep();
}

absl::Status Planning::ApplyOrders() {
  return parts_.scheduler->SetOrder(parts_.learner.order(), placement_.deferred);
}

std::vector<ParamId> Planning::GatherOrder(bool with_root) const {
  const GatherScheduler* gathers = parts_.weights->sharded().scheduler();
  if (gathers == nullptr || layout_.units().empty()) return {};
  std::vector<ParamId> ids;
  if (with_root && layout_.units().front().root) ids = layout_.units().front().params;
  for (const int unit : gathers->order()) {
    std::ranges::copy(layout_.units()[unit].params, std::back_inserter(ids));
  }
  return ids;
}

Replanner::Report Planning::OwnReport() {
  return replanner_ == nullptr ? Replanner::Report() : replanner_->OwnReport();
}

absl::Status Planning::DropGathered() {
  SHARDLINE_RETURN_IF_ERROR(weights_.CheckReleased(layout_.ids()));
  dropped_kept_ = true;
  parts_.weights->sharded().Invalidate(layout_.ids());
  return parts_.ResizeGatherMemory(Replanner::FirstPlacement(parts_.context));
}

absl::Status Planning::MoveWeight(ParamId id, bool to_device) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
  if (!layout_[id].sharded || layout_.weight_tier() == Tier::DEVICE) {
    if (to_device) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "'", layout_[id].name, "' has no place outside the device: it needs ",
        layout_.NameOf("offload_weights"), ", and a size above the persistence threshold"));
  }
  parts_.AwaitSave();
  SHARDLINE_RETURN_IF_ERROR(parts_.AwaitUpdate());
  SHARDLINE_RETURN_IF_ERROR(parts_.weights->sharded().Unpark());
  parts_.context.compute.WaitFor(parts_.context.gather);
  placement_.weights[id] = to_device ? Tier::DEVICE : layout_.weight_tier();
  return parts_.weights->sharded().Move(id, placement_.weights[id]);
}

absl::Status Planning::AwaitIdle() {
  SHARDLINE_RETURN_IF_ERROR(weights_.CheckReleased(layout_.ids()));
  return parts_.AwaitIdle();
}

absl::Status Planning::ReviewStep(std::span<const Replanner::Report> all) {
  if (replanner_ == nullptr) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(const bool due, replanner_->IsDue(all));
  if (!due) {
    return std::exchange(dropped_kept_, false) ? parts_.ResizeGatherMemory(placement_)
                                               : absl::OkStatus();
  }
  SHARDLINE_RETURN_IF_ERROR(AwaitIdle());
  TierSamples samples;
  for (const ParamId id : layout_.ids()) {
    const auto offer = [](Location& sample, const Location& other) {
      if (other && other.tier != Tier::DEVICE && other.bytes > sample.bytes) sample = other;
    };
    offer(samples.weights, parts_.weights->Shard(id));
    offer(samples.state, parts_.scheduler->shards()[id]);
  }
  SHARDLINE_ASSIGN_OR_RETURN(Placement placement, replanner_->Decide(samples));
  return ApplyPlacement(std::move(placement));
}

absl::Status Planning::Replan() {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  if (replanner_ == nullptr) return absl::FailedPreconditionError("the engine has no planner");
  if (parts_.scheduler->in_pass() || !parts_.scheduler->present().empty()) {
    return absl::FailedPreconditionError("plans can change only between accumulation windows");
  }
  SHARDLINE_RETURN_IF_ERROR(parts_.group.control->Run({.label = "the reset of the plan"}));
  SHARDLINE_RETURN_IF_ERROR(AwaitIdle());
  SHARDLINE_RETURN_IF_ERROR(parts_.Unpark());
  replanner_->Restart();
  return ApplyPlacement(Replanner::FirstPlacement(parts_.context));
}

// Each shard first goes back to the layout's tier, which keeps room for it. If shards moved
// directly, the host could be asked for memory that another shard has yet to leave.
absl::Status Planning::MoveShards(const Placement& placement) {
  const Placement all_offloaded(layout_, 0);
  for (const Placement* to : {&all_offloaded, &placement}) {
    for (const ParamId id : layout_.ids()) {
      if (layout_[id].sharded && placement.weights[id] != placement_.weights[id]) {
        SHARDLINE_RETURN_IF_ERROR(parts_.weights->sharded().Move(id, to->weights[id]));
      }
      if (placement.state[id] == placement_.state[id]) continue;
      SHARDLINE_RETURN_IF_ERROR(parts_.scheduler->shards().Move(id, to->state[id]));
      SHARDLINE_RETURN_IF_ERROR(parts_.optimizer->state().Move(id, to->state[id]));
    }
  }
  return absl::OkStatus();
}

// Needs idle streams. Memory is given back before any is taken, so that the peak is that of the old
// placement or the new. A failure fails the group, since the others cannot go on without this rank.
absl::Status Planning::ApplyPlacement(Placement placement) {
  const auto apply = [&]() -> absl::Status {
    parts_.weights->sharded().FreeUnneeded(placement);
    parts_.scheduler->SetDeferred(placement.deferred);
    SHARDLINE_RETURN_IF_ERROR(MoveShards(placement));
    dropped_kept_ = false;
    SHARDLINE_RETURN_IF_ERROR(parts_.weights->sharded().AllocateNeeded(placement));
    parts_.activations->SetQuota(placement.offloaded_activations);
    placement_ = std::move(placement);
    return ApplyOrders();
  };
  const absl::Status status = apply();
  return status.ok() ? status : parts_.group.fail(status);
}

}  // namespace shardline
