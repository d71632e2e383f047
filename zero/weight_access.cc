#include "zero/weight_access.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::Status WeightAccess::CheckHeld(ParamId id, bool held) const {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
  if (holds_[id].empty() != held) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("'", parts_.layout[id].name, held ? "' is not gathered" : "' is not released"));
}

absl::Status WeightAccess::CheckReleased(std::span<const ParamId> ids) const {
  for (const ParamId id : ids) {
    SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
    if (!parts_.layout[id].sharded || unit_holds_[parts_.layout[id].unit] == 0) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("'", parts_.layout[id].name, "' is in use by a pass"));
  }
  return absl::OkStatus();
}

Buffer WeightAccess::WithoutPadding(ParamId id, const Buffer& whole) const {
  return whole.Slice(0, parts_.layout[id].numel * SizeOf(parts_.layout[id].dtype));
}

absl::Status WeightAccess::SetInitialValue(ParamId id, const Buffer& whole) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckSize(id, whole, std::nullopt));
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckWholeWeights(id));
  parts_.AwaitSave();
  SHARDLINE_RETURN_IF_ERROR(group_.BroadcastFor(
      id, whole, absl::StrCat("the first value of '", parts_.layout[id].name, "'")));
  parts_.weights->SetInitialValue(id, whole);
  return absl::OkStatus();
}

bool WeightAccess::IsComputing(ParamId id) const {
  const GatherScheduler* gathers = parts_.weights->sharded().scheduler();
  if (gathers == nullptr || !parts_.layout[id].sharded) return true;
  return gathers->phase() != Phase::kOutside || unit_holds_[parts_.layout[id].unit] > 0;
}

absl::StatusOr<Buffer> WeightAccess::Acquire(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
  return AcquireFor(id, IsComputing(id));
}

absl::StatusOr<Buffer> WeightAccess::AcquireFor(ParamId id, bool computing) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
  SHARDLINE_RETURN_IF_ERROR(Hold(id, computing));
  absl::StatusOr<Buffer> whole = Wait(id);
  if (!whole.ok()) Release(id).IgnoreError();
  return whole;
}

absl::Status WeightAccess::Gather(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
  return Hold(id, IsComputing(id));
}

absl::Status WeightAccess::Hold(ParamId id, bool computing) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckWholeWeights(id));
  const Tracer::Call call(parts_.tracer, "gather");
  const Purpose purpose = computing ? Purpose::kCompute : Purpose::kCopy;
  SHARDLINE_RETURN_IF_ERROR(parts_.weights->Gather(id, purpose));
  holds_[id].push_back(purpose);
  parts_.tracer.Record(Trace::Event::USE, id);
  return absl::OkStatus();
}

absl::StatusOr<Buffer> WeightAccess::Wait(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, true));
  const Tracer::Call call(parts_.tracer, "wait");
  const Ranges::Range range = parts_.ranges.OfCall("wait_for_weights");
  if (parts_.weights->NeedsGather(id)) parts_.weights->sharded().Wait(id, holds_[id].back());
  SHARDLINE_RETURN_IF_ERROR(parts_.context.compute.status());
  return Destination(id);
}

absl::StatusOr<Buffer> WeightAccess::Destination(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, true));
  return WithoutPadding(id, parts_.weights->Destination(id, holds_[id].back()));
}

absl::Status WeightAccess::Release(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, true));
  parts_.weights->Release(id, holds_[id].back());
  holds_[id].pop_back();
  return absl::OkStatus();
}

absl::Status WeightAccess::CheckSharded(ParamId id) const {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
  if (parts_.layout[id].sharded) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("'", parts_.layout[id].name, "' is in no unit"));
}

absl::StatusOr<int64_t> WeightAccess::HoldUnit(ParamId member) {
  SHARDLINE_RETURN_IF_ERROR(CheckSharded(member));
  const Tracer::Call call(parts_.tracer, "gather");
  const Ranges::Range range = parts_.ranges.OfCall("wait_for_weights");
  ShardedWeights& sharded = parts_.weights->sharded();
  const int unit = parts_.layout[member].unit;
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer whole, sharded.HoldUnit(member));
  if (absl::Status status = parts_.context.compute.status(); !status.ok()) {
    sharded.ReleaseUnit(unit);
    return status;
  }
  ++unit_holds_[unit];
  parts_.tracer.Record(Trace::Event::USE, member);
  return parts_.weights->has_private_copies() ? 0 : reinterpret_cast<intptr_t>(whole.data());
}

absl::Status WeightAccess::ReleaseUnit(ParamId member) {
  SHARDLINE_RETURN_IF_ERROR(CheckSharded(member));
  const int unit = parts_.layout[member].unit;
  if (unit_holds_[unit] == 0) return absl::FailedPreconditionError("the unit is not held");
  --unit_holds_[unit];
  parts_.weights->sharded().ReleaseUnit(unit);
  return absl::OkStatus();
}

absl::Status WeightAccess::Expect(const std::vector<ParamId>& ids) {
  std::vector<int> units;
  for (const ParamId id : ids) {
    SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
    if (parts_.layout[id].sharded) units.push_back(parts_.layout[id].unit);
  }
  if (GatherScheduler* gathers = parts_.weights->sharded().scheduler()) gathers->Expect(units);
  return absl::OkStatus();
}

absl::Status WeightAccess::BeginCall(bool backward) {
  const Tracer::Call call(parts_.tracer, "begin forward");
  return parts_.BeginGathers(backward ? Phase::kBackwardCall : Phase::kCall);
}

absl::Status WeightAccess::EndCall() {
  const Tracer::Call call(parts_.tracer, "end forward");
  return parts_.EndGathers();
}

absl::Status WeightAccess::Join() {
  GatherScheduler* gathers = parts_.weights->sharded().scheduler();
  return gathers == nullptr ? absl::OkStatus() : gathers->Join();
}

absl::Status WeightAccess::KeepWithin(int64_t bytes) {
  SHARDLINE_RETURN_IF_ERROR(CheckReleased(parts_.layout.ids()));
  SHARDLINE_RETURN_IF_ERROR(parts_.EnsureGatherMemory());
  return parts_.weights->sharded().KeepWithin(
      std::min(bytes, parts_.ledger.Headroom(Memory::kDevice)));
}

absl::Status WeightAccess::EndKeeping() {
  SHARDLINE_RETURN_IF_ERROR(CheckReleased(parts_.layout.ids()));
  parts_.weights->sharded().EndKeeping();
  return absl::OkStatus();
}

absl::StatusOr<Buffer> WeightAccess::BeginWrite(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckWholeWeights(id));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer whole, parts_.weights->BeginWrite(id));
  SHARDLINE_RETURN_IF_ERROR(parts_.context.compute.status());
  return WithoutPadding(id, whole);
}

absl::Status WeightAccess::EndWrite(ParamId id, bool written) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  if (written && parts_.layout[id].sharded) parts_.AwaitSave();
  parts_.weights->EndWrite(id, written);
  return parts_.context.compute.status();
}

// Follows the steps in weights/weights.h, once no save is reading the shards and no update on the
// host is writing them. In a step, the exchange of the gradient norm serves as the barrier. Here
// there is no such exchange, so shared memory needs a barrier of its own.
absl::Status WeightAccess::CommitWrites() {
  const Context& context = parts_.context;
  Weights& weights = *parts_.weights;
  if (weights.AnyOpenWrite().has_value()) return absl::OkStatus();
  parts_.AwaitSave();
  SHARDLINE_RETURN_IF_ERROR(parts_.AwaitUpdate());
  SHARDLINE_RETURN_IF_ERROR(weights.CheckWrites());
  context.reduce.WaitFor(context.compute);
  if (context.layout.shares_weights()) {
    context.shard_group().reduce->Launch(context.reduce, {.label = "the commit of writes"});
  }
  weights.CommitWrites();
  weights.Publish({});
  return context.compute.status();
}

}  // namespace shardline
