#include "zero/value_access.h"

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::Status ValueAccess::Check(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  return parts_.CheckId(id);
}

absl::Status ValueAccess::CheckOwn(ParamId id, const Buffer& own, int64_t width) const {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
  if (own.size() == layout_.Owned(id) * width) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("this rank's part of '", layout_[id].name,
                                                 "' needs ", layout_.Owned(id) * width,
                                                 " bytes, not ", own.size()));
}

absl::StatusOr<Buffer> ValueAccess::Assemble(ParamId id, const std::string& label, int64_t width,
                                             bool whole, Fill fill) {
  const int64_t count = whole ? layout_[id].numel : layout_.Owned(id);
  if (count == 0) return Buffer();
  const int64_t bytes = layout_[id].shard_numel * width;
  const int shards = whole ? layout_.owners(id) : 1;
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer copy, parts_.ledger.Allocate(MemoryCategory::kCopies, bytes * shards, label));
  const Buffer own = copy.Slice(whole ? layout_.owner(id) * bytes : 0, bytes);
  SHARDLINE_RETURN_IF_ERROR(fill(own));
  if (shards > 1) {
    SHARDLINE_RETURN_IF_ERROR(group_.Run({.kind = Collective::Kind::kAllGather,
                                          .label = label,
                                          .send = own.data(),
                                          .receive = copy.data(),
                                          .bytes = bytes},
                                         *context_.shard_group(layout_[id].domain).gather));
  }
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  return copy.Slice(0, count * width);
}

absl::StatusOr<Buffer> ValueAccess::CopyOut(ParamId id, const char* what, bool whole, Fill fill) {
  parts_.scheduler->shards().Finish(context_.compute);
  return Assemble(id, absl::StrCat("the ", what, " of '", layout_[id].name, "'"), kFloatBytes,
                  whole, fill);
}

absl::StatusOr<Buffer> ValueAccess::Gather(ParamId id, const Buffer& own, int64_t width,
                                           const std::string& label) {
  SHARDLINE_RETURN_IF_ERROR(CheckOwn(id, own, width));
  const Buffer kept = context_.device.Adopt(own);
  return Assemble(id, label, width, /*whole=*/true, [&](const Buffer& place) {
    if (kept.size() > 0) {
      context_.kernels.Copy(context_.compute, kept.data(), place.data(), kept.size());
    }
    return absl::OkStatus();
  });
}

absl::Status ValueAccess::Load(ParamId id, const Location& from, DType dtype, const Buffer& to) {
  if (dtype == DType::kFloat32) {
    mover().Load(context_.compute, from, to.data());
    return absl::OkStatus();
  }
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer stored,
      parts_.ledger.Allocate(MemoryCategory::kCopies, BytesOf(dtype, layout_[id].shard_numel),
                             "a copy of a shard"));
  mover().Load(context_.compute, from, stored.data());
  context_.kernels.Convert(context_.compute,
                           {{{stored.data(), dtype}, {to.data()}, layout_.Owned(id)}});
  return absl::OkStatus();
}

absl::Status ValueAccess::Store(ParamId id, Elements from, const Location& to, DType dtype) {
  Buffer rounded;
  if (dtype != DType::kFloat32) {
    SHARDLINE_ASSIGN_OR_RETURN(
        rounded,
        parts_.ledger.Allocate(MemoryCategory::kCopies, BytesOf(dtype, layout_[id].shard_numel),
                               "a copy of a shard"));
    context_.kernels.Convert(context_.compute,
                             {{from, {rounded.data(), dtype}, layout_.Owned(id)}});
    from = {rounded.data(), dtype};
  }
  mover().Save(context_.compute, from.data, to);
  mover().Finish(context_.compute);
  return context_.compute.status();
}

absl::Status ValueAccess::LoadState(ParamId id, State state, const Buffer& to) {
  SHARDLINE_ASSIGN_OR_RETURN(const Location shard, parts_.optimizer->state().Locate(id, state));
  return Load(id, shard, parts_.optimizer->state().TypeOf(id, state), to);
}

absl::Status ValueAccess::SetClipping(bool clips) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  parts_.optimizer->set_clips(clips);
  return absl::OkStatus();
}

absl::Status ValueAccess::SetGradientFactor(double factor) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  if (!std::isfinite(factor) || factor <= 0) {
    return absl::InvalidArgumentError(absl::StrCat("the gradients' factor cannot be ", factor));
  }
  parts_.optimizer->set_gradient_factor(factor);
  return absl::OkStatus();
}

absl::Status ValueAccess::SetPasses(int passes) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  if (passes < 1) return absl::InvalidArgumentError("a window needs at least one pass");
  parts_.optimizer->set_passes(passes);
  return absl::OkStatus();
}

absl::Status ValueAccess::SetCoalescing(bool coalesces) {
  SHARDLINE_RETURN_IF_ERROR(parts_.EndBackward());
  parts_.scheduler->set_coalesces(coalesces);
  return absl::OkStatus();
}

absl::StatusOr<StepState> ValueAccess::PreviewStep() {
  const Tracer::Call call(parts_.tracer, "update");
  SHARDLINE_RETURN_IF_ERROR(parts_.FlushGradients());
  // A lack of memory must show before the caller's own update, which cannot be undone.
  SHARDLINE_RETURN_IF_ERROR(parts_.Unpark());
  SHARDLINE_RETURN_IF_ERROR(parts_.optimizer->Decide(parts_.scheduler->shards()).status());
  return parts_.optimizer->DecideWithOtherParts("the gradient norm of all parts");
}

absl::Status ValueAccess::SettleGradients() {
  SHARDLINE_RETURN_IF_ERROR(parts_.EndBackward());
  return parts_.scheduler->settled() ? absl::OkStatus() : parts_.scheduler->Flush();
}

absl::StatusOr<std::pair<std::vector<int32_t>, bool>> ValueAccess::TakeArrivals() {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  std::vector<int32_t> indices;
  for (const ParamId id : parts_.scheduler->TakeArrivals()) {
    indices.push_back(static_cast<int32_t>(id));
  }
  return std::pair(std::move(indices), parts_.scheduler->settled());
}

absl::StatusOr<Buffer> ValueAccess::ReadGradient(ParamId id, bool whole) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
  SHARDLINE_RETURN_IF_ERROR(SettleGradients());
  if (!parts_.scheduler->present().Has(id)) return Buffer();
  return CopyOut(id, "gradient", whole, [&](const Buffer& own) {
    return Load(id, parts_.scheduler->shards()[id], layout_[id].gradient_dtype, own);
  });
}

absl::StatusOr<std::vector<double>> ValueAccess::ReadSquares(const std::vector<int32_t>& ids) {
  if (layout_.reproducible()) {
    return absl::FailedPreconditionError("reproducible mode keeps no rounded sums of squares");
  }
  SHARDLINE_RETURN_IF_ERROR(SettleGradients());
  if (!squares_) {
    SHARDLINE_ASSIGN_OR_RETURN(
        squares_, context_.device.AllocatePinned(
                      static_cast<int64_t>(layout_.size() * sizeof(double)), "gradient norms"));
  }
  // The sums are ready before offloaded shards have come to rest.
  context_.compute.WaitFor(context_.reduce);
  context_.kernels.Copy(context_.compute, parts_.scheduler->shards().squares(), squares_.data(),
                        squares_.size());
  SHARDLINE_RETURN_IF_ERROR(context_.compute.Synchronize());
  std::vector<double> sums;
  sums.reserve(ids.size());
  for (const int32_t id : ids) {
    SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(static_cast<ParamId>(id)));
    sums.push_back(
        squares_.as<double>()[parts_.scheduler->shards().SlotOf(static_cast<ParamId>(id))]);
  }
  return sums;
}

absl::Status ValueAccess::WriteGradient(ParamId id, const Buffer& own) {
  SHARDLINE_RETURN_IF_ERROR(CheckOwn(id, own, kFloatBytes));
  SHARDLINE_RETURN_IF_ERROR(SettleGradients());
  SHARDLINE_RETURN_IF_ERROR(parts_.scheduler->shards().Unpark());
  return parts_.scheduler->Overwrite(id, own);
}

absl::Status ValueAccess::DropGradient(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckId(id));
  SHARDLINE_RETURN_IF_ERROR(parts_.EndBackward());
  parts_.scheduler->Clear(id);
  return absl::OkStatus();
}

absl::Status ValueAccess::SetNextWeight(ParamId id, const Buffer& own) {
  SHARDLINE_RETURN_IF_ERROR(Check(id));
  const Location shard = parts_.scheduler->shards()[id];
  if (!parts_.scheduler->present().Has(id) || own.size() != layout_.Owned(id) * kFloatBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", layout_[id].name, "' has no gradient of ", own.size(), " bytes here"));
  }
  const Buffer kept = context_.device.Adopt(own);
  return Store(id, {kept.data()}, shard, layout_[id].gradient_dtype);
}

absl::StatusOr<Buffer> ValueAccess::ReadMaster(ParamId id, bool whole) {
  SHARDLINE_RETURN_IF_ERROR(Check(id));
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckWholeWeights(id));
  return CopyOut(id, "master weight", whole, [&](const Buffer& own) -> absl::Status {
    SHARDLINE_ASSIGN_OR_RETURN(const Buffer shard, parts_.weights->WrittenShard(id));
    const Elements weight = {shard.data(), layout_[id].dtype};
    if (!layout_[id].has_master) {
      context_.kernels.Convert(context_.compute, {{weight, {own.data()}, layout_.Owned(id)}});
      return absl::OkStatus();
    }
    SHARDLINE_RETURN_IF_ERROR(LoadState(id, State::kMaster, own));
    context_.kernels.Refresh(context_.compute, {weight, own.as<float>(), layout_.Owned(id)});
    return absl::OkStatus();
  });
}

absl::StatusOr<Buffer> ValueAccess::ReadState(ParamId id, State state, bool whole) {
  if (state == State::kMaster) return ReadMaster(id, whole);
  SHARDLINE_RETURN_IF_ERROR(Check(id));
  SHARDLINE_RETURN_IF_ERROR(parts_.optimizer->state().Locate(id, state).status());
  return CopyOut(id, "optimizer state", whole,
                 [&](const Buffer& own) { return LoadState(id, state, own); });
}

absl::Status ValueAccess::WriteState(ParamId id, State state, const Buffer& values, bool whole) {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(whole ? parts_.CheckSize(id, values, DType::kFloat32)
                                  : CheckOwn(id, values, kFloatBytes));
  if (state == State::kMaster && !layout_[id].has_master) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(const Location shard, parts_.optimizer->state().Locate(id, state));
  parts_.AwaitSave();
  const Elements own = whole ? layout_.OwnPart(id, {values.data()}) : Elements{values.data()};
  return Store(id, own, shard, parts_.optimizer->state().TypeOf(id, state));
}

absl::StatusOr<int64_t> ValueAccess::ReadSteps(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(Check(id));
  return parts_.optimizer->state().ReadSteps(id);
}

absl::Status ValueAccess::WriteSteps(ParamId id, int64_t steps) {
  SHARDLINE_RETURN_IF_ERROR(Check(id));
  return parts_.optimizer->state().WriteSteps(id, steps);
}

}  // namespace shardline
