#include "zero/checkpoints.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/health/lockstep.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_search.h"

namespace shardline {

int64_t Checkpoints::StagingBytes(int64_t wanted) const {
  return std::max(std::min(wanted, planning_.SpareHostBytes()),
                  CheckpointStorage::kLeastStagingBytes);
}

absl::Status Checkpoints::SyncShards(const char* verb) {
  SHARDLINE_RETURN_IF_ERROR(FinishSave());
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckWholeWeights());
  if (const std::optional<ParamId> open = parts_.weights->AnyOpenWrite()) {
    return absl::FailedPreconditionError(absl::StrCat("cannot ", verb, " a checkpoint while '",
                                                      parts_.layout[*open].name,
                                                      "' is in GatheredParameters"));
  }
  SHARDLINE_RETURN_IF_ERROR(weights_.CommitWrites());
  parts_.AbandonGathers();
  parts_.tiers.weights().mover->Finish(parts_.context.compute);
  SHARDLINE_RETURN_IF_ERROR(weights_.CheckReleased(parts_.layout.ids()));
  return parts_.AwaitIdle();
}

absl::Status Checkpoints::AgreeAmongParts(const absl::Status& own, Lockstep& ranks) const {
  return parts_.group.everyone == nullptr ? own : ranks.Agree(own);
}

absl::StatusOr<bool> Checkpoints::Save(SaveRequest request) {
  for (const SaveRequest::Param& param : request.params) {
    SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(param.id));
  }
  if (request.in_background && parts_.group.background == nullptr) {
    return absl::InvalidArgumentError("the group has no channel for a save in the background");
  }
  Lockstep ranks(&parts_.group.all(), "the start of a save");
  // Snapshots may come in every step, and the planner must still get one to measure.
  if (request.target.memory == nullptr) planning_.MarkAtypicalStep();
  SHARDLINE_RETURN_IF_ERROR(AgreeAmongParts(SyncShards("save"), ranks));
  // A lone rank that reads its weights in place would unpark them under the job, at their next use.
  const auto is_parked = [&](ParamId id) { return parts_.weights->Shard(id).tier != Tier::DEVICE; };
  const bool can_go_on =
      parts_.layout.gathers() || std::ranges::none_of(parts_.layout.ids(), is_parked);
  const bool in_background =
      request.in_background &&
      AgreeAmongParts(can_go_on ? absl::OkStatus() : absl::CancelledError(), ranks).ok();
  const int64_t staging = request.storage.staging_bytes =
      StagingBytes(request.storage.staging_bytes);
  // Without snapshots, a checkpoint in memory is a copy that the caller has asked for.
  const MemoryCategory category =
      parts_.options.snapshot_copies() > 0 ? MemoryCategory::kSnapshots : MemoryCategory::kCopies;
  request.storage.account = [&ledger = parts_.ledger, category](
                                int64_t bytes, std::string_view purpose,
                                CheckpointStorage::Allocate allocate) {
    return ledger.Allocate(category, bytes, purpose, {allocate, Memory::kHost});
  };
  request.storage.unshared_hint = parts_.options.names().empty()
                                      ? ""
                                      : ", or set " + parts_.layout.NameOf("node_local_storage");
  SHARDLINE_ASSIGN_OR_RETURN(
      std::unique_ptr<SaveJob> job,
      SaveJob::Begin(parts_.context, *parts_.weights, *parts_.optimizer, std::move(request)));
  if (!in_background) {
    SHARDLINE_RETURN_IF_ERROR(job->Run());
    return false;
  }
  parts_.save = std::move(job);
  return parts_.save->Start(planning_.SpareHostBytes() - staging);
}

absl::Status Checkpoints::FinishSave() {
  parts_.AwaitSave();
  absl::Status status = std::exchange(parts_.save_status, absl::OkStatus());
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("the save in the background has failed: ", status.message())};
}

absl::StatusOr<std::unique_ptr<CheckpointReader>> Checkpoints::Find(const CheckpointTarget& target,
                                                                    CheckpointStorage storage) {
  SHARDLINE_RETURN_IF_ERROR(FinishSave());
  storage.staging_bytes = StagingBytes(storage.staging_bytes);
  Lockstep ranks(&parts_.group.all(), "the search for a checkpoint");
  return FindCheckpoint(target, storage, ranks, parts_.group.background.get());
}

absl::Status Checkpoints::Restore(CheckpointReader& reader, const RestoreRequest& request) {
  for (const RestoreRequest::Param& param : request.params) {
    SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(param.id));
  }
  Lockstep ranks(&parts_.group.all(), "the check of a checkpoint");
  SHARDLINE_RETURN_IF_ERROR(AgreeAmongParts(weights_.CheckReleased(parts_.layout.ids()), ranks));
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(reader.Verify(ranks.rank(), ranks.size(), ranks)));
  planning_.MarkAtypicalStep();
  SHARDLINE_RETURN_IF_ERROR(AgreeAmongParts(SyncShards("load"), ranks));
  parts_.weights->sharded().Invalidate(parts_.layout.ids());
  SHARDLINE_RETURN_IF_ERROR(shardline::Restore(parts_.context, *parts_.weights, *parts_.optimizer,
                                               reader, request,
                                               StagingBytes(CheckpointStorage().staging_bytes)));
  SHARDLINE_RETURN_IF_ERROR(parts_.EndBackward());
  parts_.scheduler->Clear();
  return absl::OkStatus();
}

}  // namespace shardline
