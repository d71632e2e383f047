// Engine's methods that save and restore checkpoints.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/health/lockstep.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_reader.h"
#include "zero/engine.h"
#include "zero/restoring.h"
#include "zero/save_job.h"

namespace shardline {

int64_t Engine::HostRoom() const {
  const Memory memory = device_->is_host() ? Memory::kDevice : Memory::kHost;
  int64_t room = ledger_.Room(memory);
  if (device_->is_host() && replanner_ != nullptr) {
    if (const std::optional<Forecast>& forecast = replanner_->forecast()) {
      int64_t planned = 0;
      for (const MemoryUse& use : forecast->memory()) {
        if (use.tier() == Tier::DEVICE) planned += use.bytes();
      }
      room = std::min(room, options_.planner().limit().device() - planned);
    }
  }
  return room;
}

int64_t Engine::StagingBytes(int64_t wanted) const {
  return std::max(std::min(wanted, HostRoom()), CheckpointStorage::kLeastStagingBytes);
}

absl::Status Engine::SettleShards(const char* doing) {
  SHARDLINE_RETURN_IF_ERROR(FinishSave());
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  if (const std::optional<ParamId> pinned = weights_->AnyPinned()) {
    return absl::FailedPreconditionError(absl::StrCat("cannot ", doing, " a checkpoint while '",
                                                      layout_[*pinned].name,
                                                      "' is in GatheredParameters"));
  }
  if (replanner_ != nullptr) replanner_->DistrustStep();
  SHARDLINE_RETURN_IF_ERROR(CommitWrites());
  weights_->sharded().Rewind();
  tiers_.weights().mover->Finish(context_.compute);
  return AwaitStreams();
}

absl::StatusOr<bool> Engine::Save(SaveRequest request) {
  for (const SaveRequest::Param& param : request.params)
    SHARDLINE_RETURN_IF_ERROR(CheckId(param.id));
  if (request.in_background && group_.background == nullptr) {
    return absl::InvalidArgumentError("the group has no channel for a save in the background");
  }
  SHARDLINE_RETURN_IF_ERROR(SettleShards("save"));
  const bool in_background = request.in_background;
  const int64_t staging = request.storage.staging_bytes =
      StagingBytes(request.storage.staging_bytes);
  SHARDLINE_ASSIGN_OR_RETURN(std::unique_ptr<SaveJob> saving,
                             SaveJob::Begin(context_, *weights_, *optimizer_, std::move(request)));
  if (!in_background) {
    SHARDLINE_RETURN_IF_ERROR(saving->Run());
    return false;
  }
  save_job_ = std::move(saving);
  return save_job_->Start(HostRoom() - staging);
}

void Engine::AwaitSave() {
  if (save_job_ == nullptr) return;
  unreported_save_ = save_job_->Wait();
  save_job_.reset();
}

absl::Status Engine::FinishSave() {
  AwaitSave();
  absl::Status status = std::exchange(unreported_save_, absl::OkStatus());
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("the save in the background has failed: ", status.message())};
}

absl::StatusOr<std::unique_ptr<CheckpointReader>> Engine::FindCheckpoint(
    const std::string& directory, const std::optional<std::string>& tag,
    CheckpointStorage storage) {
  SHARDLINE_RETURN_IF_ERROR(FinishSave());
  storage.staging_bytes = StagingBytes(storage.staging_bytes);
  Lockstep ranks(group_.control.get(), "the search for a checkpoint");
  return CheckpointReader::Find(directory, tag, storage, ranks);
}

absl::Status Engine::Restore(CheckpointReader& reader, const RestoreRequest& request) {
  for (const RestoreRequest::Param& param : request.params) {
    SHARDLINE_RETURN_IF_ERROR(CheckId(param.id));
  }
  for (const ParamId id : layout_.ids()) SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  Lockstep ranks(group_.control.get(), "the check of a checkpoint");
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(reader.Verify(ranks.rank(), ranks.size(), ranks)));
  SHARDLINE_RETURN_IF_ERROR(SettleShards("load"));
  weights_->sharded().Invalidate(layout_.ids());
  SHARDLINE_RETURN_IF_ERROR(shardline::Restore(context_, *weights_, *optimizer_, reader, request,
                                               StagingBytes(CheckpointStorage().staging_bytes)));
  return DiscardGradients();
}

absl::Status Engine::Agree(const absl::Status& own, const std::string& label) {
  return Lockstep(group_.control.get(), label).Agree(own);
}

}  // namespace shardline
