// Engine's methods that read and write whole gradients and optimizer state.

#include <string>

#include "absl/strings/str_cat.h"
#include "core/status_macros.h"
#include "zero/engine.h"

namespace shardline {

absl::StatusOr<Buffer> Engine::GatherShards(ParamId id, const Location& shard, const char* what,
                                            bool refresh) {
  const std::string label = absl::StrCat("the ", what, " of '", layout_[id].name, "'");
  const int64_t bytes = layout_[id].shard_numel * SizeOf(DType::kFloat32);
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer whole,
                             ledger_.Allocate(Holding::kCopies, bytes * layout_.owners(), label));
  const Buffer own = whole.Slice(layout_.owner() * bytes, bytes);
  const Mover::Move move = {shard, own.data()};
  reducer_->shards().Finish(context_.compute);
  tiers_.state().mover->Load(context_.compute, {&move, 1});
  if (refresh) {
    SHARDLINE_ASSIGN_OR_RETURN(const Buffer weight, weights_->WrittenShard(id));
    context_.kernels.Refresh(
        context_.compute, {{weight.data(), layout_[id].dtype}, own.as<float>(), layout_.Owned(id)});
  }
  if (layout_.owners() > 1) {
    SHARDLINE_RETURN_IF_ERROR(RunOnGatherStream({.kind = Collective::Kind::kAllGather,
                                                 .label = label,
                                                 .send = own.data(),
                                                 .receive = whole.data(),
                                                 .bytes = bytes}));
  }
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  return whole.Slice(0, layout_[id].numel * SizeOf(DType::kFloat32));
}

absl::StatusOr<Buffer> Engine::ReadGradient(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  SHARDLINE_RETURN_IF_ERROR(Flush());
  if (!reducer_->present().Has(id)) return Buffer();
  return GatherShards(id, reducer_->shards()[id], "gradient", /*refresh=*/false);
}

absl::Status Engine::WriteGradient(ParamId id, const Buffer& whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, whole, DType::kFloat32));
  SHARDLINE_RETURN_IF_ERROR(Flush());
  return reducer_->Overwrite(id, whole);
}

absl::StatusOr<Buffer> Engine::ReadState(ParamId id, Optimizer::State state) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  SHARDLINE_ASSIGN_OR_RETURN(const Location shard, optimizer_->state().Locate(id, state));
  return GatherShards(id, shard, "optimizer state", state == Optimizer::State::kMaster);
}

absl::Status Engine::WriteState(ParamId id, Optimizer::State state, const Buffer& whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, whole, DType::kFloat32));
  SHARDLINE_ASSIGN_OR_RETURN(const Location shard, optimizer_->state().Locate(id, state));
  AwaitSave();
  const Mover::Move move = {shard, static_cast<char*>(layout_.OwnPart(id, {whole.data()}).data)};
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
