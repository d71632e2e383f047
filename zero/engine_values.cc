// Engine's methods that read and write gradients and optimizer state.

#include <string>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "zero/engine.h"

namespace shardline {

absl::StatusOr<Buffer> Engine::CopyOut(ParamId id, const char* what, bool whole,
                                       absl::FunctionRef<absl::Status(const Buffer&)> fill) {
  const int64_t count = whole ? layout_[id].numel : layout_.Owned(id);
  if (count == 0) return Buffer();
  const std::string label = absl::StrCat("the ", what, " of '", layout_[id].name, "'");
  const int64_t bytes = layout_[id].shard_numel * SizeOf(DType::kFloat32);
  const int shards = whole ? layout_.owners() : 1;
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer copy,
                             ledger_.Allocate(MemoryCategory::kCopies, bytes * shards, label));
  const Buffer own = copy.Slice(whole ? layout_.owner() * bytes : 0, bytes);
  round_scheduler_->shards().Finish(context_.compute);
  SHARDLINE_RETURN_IF_ERROR(fill(own));
  if (shards > 1) {
    SHARDLINE_RETURN_IF_ERROR(RunOnGatherStream({.kind = Collective::Kind::kAllGather,
                                                 .label = label,
                                                 .send = own.data(),
                                                 .receive = copy.data(),
                                                 .bytes = bytes}));
  }
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  return copy.Slice(0, count * SizeOf(DType::kFloat32));
}

absl::Status Engine::LoadState(ParamId id, Optimizer::State state, const Buffer& to) {
  SHARDLINE_ASSIGN_OR_RETURN(const Location shard, optimizer_->state().Locate(id, state));
  const DType dtype = optimizer_->state().TypeOf(id, state);
  Buffer stored = to;
  if (dtype != DType::kFloat32) {
    SHARDLINE_ASSIGN_OR_RETURN(
        stored, ledger_.Allocate(MemoryCategory::kCopies, layout_[id].moment_bytes(), "a moment"));
  }
  const Mover::Move move = {shard, stored.data()};
  tiers_.state().mover->Load(context_.compute, {&move, 1});
  if (dtype != DType::kFloat32) {
    context_.kernels.Convert(context_.compute,
                             {{{stored.data(), dtype}, {to.data()}, layout_.Owned(id)}});
  }
  return absl::OkStatus();
}

absl::StatusOr<StepState> Engine::PreviewStep() {
  const Tracer::Call call(tracer_, "update");
  SHARDLINE_RETURN_IF_ERROR(Flush());
  return optimizer_->Preview(round_scheduler_->shards());
}

absl::StatusOr<Buffer> Engine::CopyGradient(ParamId id, bool whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  SHARDLINE_RETURN_IF_ERROR(whole ? Flush() : CheckTraining());
  if (!round_scheduler_->present().Has(id)) return Buffer();
  return CopyOut(id, "gradient", whole, [&](const Buffer& own) {
    const Mover::Move move = {round_scheduler_->shards()[id], own.data()};
    tiers_.state().mover->Load(context_.compute, {&move, 1});
    return absl::OkStatus();
  });
}

absl::StatusOr<Buffer> Engine::CopyMaster(ParamId id, bool whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  return CopyOut(id, "master weight", whole, [&](const Buffer& own) -> absl::Status {
    SHARDLINE_ASSIGN_OR_RETURN(const Buffer shard, weights_->WrittenShard(id));
    const Elements weight = {shard.data(), layout_[id].dtype};
    if (!layout_[id].has_master) {
      context_.kernels.Convert(context_.compute, {{weight, {own.data()}, layout_.Owned(id)}});
      return absl::OkStatus();
    }
    SHARDLINE_RETURN_IF_ERROR(LoadState(id, Optimizer::State::kMaster, own));
    context_.kernels.Refresh(context_.compute, {weight, own.as<float>(), layout_.Owned(id)});
    return absl::OkStatus();
  });
}

absl::Status Engine::SetSubtrahend(ParamId id, const Buffer& own) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  if (!round_scheduler_->present().Has(id) || own.size() != round_scheduler_->shards()[id].bytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", layout_[id].name, "' has no gradient of ", own.size(), " bytes here"));
  }
  const Mover::Move move = {round_scheduler_->shards()[id], own.data()};
  tiers_.state().mover->Save(context_.compute, {&move, 1});
  tiers_.state().mover->Finish(context_.compute);
  return context_.compute.Synchronize();
}

absl::Status Engine::WriteGradient(ParamId id, const Buffer& whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, whole, DType::kFloat32));
  SHARDLINE_RETURN_IF_ERROR(Flush());
  return round_scheduler_->Overwrite(id, whole);
}

absl::StatusOr<Buffer> Engine::ReadState(ParamId id, Optimizer::State state) {
  if (state == Optimizer::State::kMaster) return CopyMaster(id, /*whole=*/true);
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  SHARDLINE_RETURN_IF_ERROR(optimizer_->state().Locate(id, state).status());
  return CopyOut(id, "optimizer state", /*whole=*/true,
                 [&](const Buffer& own) { return LoadState(id, state, own); });
}

absl::Status Engine::WriteState(ParamId id, Optimizer::State state, const Buffer& whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, whole, DType::kFloat32));
  if (state == Optimizer::State::kMaster && !layout_[id].has_master) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(const Location shard, optimizer_->state().Locate(id, state));
  AwaitSave();
  Elements own = layout_.OwnPart(id, {whole.data()});
  Buffer rounded;
  if (const DType dtype = optimizer_->state().TypeOf(id, state); dtype != DType::kFloat32) {
    SHARDLINE_ASSIGN_OR_RETURN(
        rounded, ledger_.Allocate(MemoryCategory::kCopies, layout_[id].moment_bytes(), "a moment"));
    context_.kernels.Convert(context_.compute, {{own, {rounded.data(), dtype}, layout_.Owned(id)}});
    own = {rounded.data(), dtype};
  }
  const Mover::Move move = {shard, static_cast<char*>(own.data)};
  tiers_.state().mover->Save(context_.compute, {&move, 1});
  tiers_.state().mover->Finish(context_.compute);
  return context_.compute.status();
}

absl::StatusOr<int64_t> Engine::ReadSteps(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  return optimizer_->state().ReadSteps(id);
}

absl::Status Engine::WriteSteps(ParamId id, int64_t steps) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  return optimizer_->state().WriteSteps(id, steps);
}

}  // namespace shardline
