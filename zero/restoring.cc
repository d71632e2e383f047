#include "zero/restoring.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "aio/pinned_memory.h"
#include "comm/health/lockstep.h"
#include "core/base/status_macros.h"
#include "core/cpu/vector_ops.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/coded_arrays.h"
#include "zero/state/host_access.h"

namespace shardline {
namespace {

using enum OptimizerState::Array;

std::optional<DType> ValuesOf(const Manifest::Array& array) {
  return FindDType(ValueTypeOf(array));
}

// One parameter's arrays in the checkpoint.
struct Stored {
  RestoreRequest::Param param;
  const Manifest::Array* weight = nullptr;
  DType dtype = DType::kFloat32;
  std::array<const Manifest::Array*, OptimizerState::kArrays.size()> state = {};

  const Manifest::Array* operator[](OptimizerState::Array kind) const {
    return state[static_cast<int>(kind)];
  }
};

class RestoreJob {
 public:
  RestoreJob(const Context& context, Weights& weights, OptimizerState& state,
             CheckpointReader& reader, Lockstep& ranks)
      : context_(context),
        layout_(context.layout),
        weights_(weights),
        state_(state),
        reader_(reader),
        ranks_(ranks) {}

  // All that can fail for a cause that is known beforehand.
  absl::Status Prepare(const RestoreRequest& request, int64_t staging_bytes) {
    int64_t largest = 1;
    for (const RestoreRequest::Param& param : request.params) {
      SHARDLINE_ASSIGN_OR_RETURN(stored_.emplace_back(), FindArrays(param));
      SHARDLINE_RETURN_IF_ERROR(ranks_.Tick());
      largest = std::max(largest, layout_[param.id].shard_numel);
    }
    const auto most =
        static_cast<int64_t>(std::bit_floor<uint64_t>(staging_bytes / 4 / kFloatBytes));
    window_ = RoundUp(std::min(largest, most), kChecksumBlockBytes);
    SHARDLINE_ASSIGN_OR_RETURN(staging_, AllocatePinned(&context_.device, 2 * window_ * kFloatBytes,
                                                        "a checkpoint's staging"));
    return absl::OkStatus();
  }

  absl::Status Allocate() {
    for (const OptimizerState::Array kind : OptimizerState::kArrays) {
      std::vector<ParamId> ids;
      for (const Stored& stored : stored_) {
        if (kind == kMaster ? GetsMaster(stored)
                            : stored.param.with_state && stored[kind] != nullptr) {
          ids.push_back(stored.param.id);
        }
      }
      SHARDLINE_RETURN_IF_ERROR(state_.Ensure(kind, ids));
    }
    return context_.compute.Synchronize();
  }

  absl::Status Apply(HostAccess& access) {
    for (const Stored& stored : stored_) {
      const ParamId id = stored.param.id;
      for (int64_t begin = 0; begin < layout_.Owned(id); begin += window_) {
        const int64_t count = std::min(window_, layout_.Owned(id) - begin);
        SHARDLINE_RETURN_IF_ERROR(ApplyWeight(stored, begin, count, access));
        SHARDLINE_RETURN_IF_ERROR(ApplyMoments(stored, begin, count, access));
        SHARDLINE_RETURN_IF_ERROR(ranks_.Tick());
      }
      if (stored.param.with_state) {
        SHARDLINE_RETURN_IF_ERROR(state_.WriteSteps(id, stored.weight->steps()));
      }
    }
    return absl::OkStatus();
  }

 private:
  // This rank's first element, if it owns any.
  int64_t First(ParamId id) const {
    return std::min(layout_.owner(id) * layout_[id].shard_numel, layout_[id].numel);
  }

  absl::StatusOr<Stored> FindArrays(const RestoreRequest::Param& param) {
    Stored stored = {param, reader_.array(absl::StrCat(kWeightPrefix, param.name))};
    const auto unfit = [&](std::string_view key, std::string_view why) {
      return absl::InvalidArgumentError(
          absl::StrCat("'", key, "' in '", reader_.path(), "' ", why));
    };
    if (stored.weight == nullptr) return unfit(param.name, "is missing");
    const std::optional<DType> dtype = ValuesOf(*stored.weight);
    if (!dtype.has_value()) return unfit(param.name, "is not in fp32, bf16 or fp16");
    stored.dtype = *dtype;
    std::vector arrays = {stored.weight};
    for (size_t i = 0; i < stored.state.size(); ++i) {
      if (!param.with_state && i != static_cast<size_t>(kMaster)) continue;
      stored.state[i] = reader_.array(absl::StrCat(kStatePrefixes[i], param.name));
      if (stored.state[i] != nullptr) arrays.push_back(stored.state[i]);
    }
    for (const Manifest::Array* array : arrays) {
      const bool is_whole = param.region.empty();
      if ((!is_whole && !FitsShape(param.region, array->shape())) ||
          (is_whole ? ElementsOf(*array) : ElementsOf(param.region)) != layout_[param.id].numel) {
        return unfit(array->key(), "has another size");
      }
      SHARDLINE_RETURN_IF_ERROR(
          reader_.OpenFilesOf(*array, param.region, First(param.id), layout_.Owned(param.id)));
      const std::optional<DType> type = ValuesOf(*array);
      if (!type.has_value() || (array == stored[kMaster] && type != DType::kFloat32)) {
        return unfit(array->key(), "has the wrong dtype");
      }
    }
    return stored;
  }

  bool GetsMaster(const Stored& stored) const {
    const Param& param = layout_[stored.param.id];
    return stored.param.with_state && param.has_master &&
           (stored[kMaster] != nullptr || stored.dtype != param.dtype);
  }

  absl::Status Read(const Manifest::Array& array, const Stored& stored, int64_t begin,
                    int64_t count, char* to) {
    const int64_t bytes = BytesOf(ValuesOf(array).value_or(DType::kFloat32), count);
    return reader_.Read(array, stored.param.region, First(stored.param.id) + begin,
                        {to, static_cast<size_t>(bytes)});
  }

  absl::Status ApplyWeight(const Stored& stored, int64_t begin, int64_t count, HostAccess& access) {
    const ParamId id = stored.param.id;
    const DType dtype = layout_[id].dtype;
    char* weight = staging_.data();
    const Buffer master = staging_.Slice(window_ * kFloatBytes, count * kFloatBytes);
    SHARDLINE_RETURN_IF_ERROR(Read(*stored.weight, stored, begin, count, weight));
    const bool reads_master =
        stored[kMaster] != nullptr && (stored.dtype != dtype || GetsMaster(stored));
    if (reads_master) {
      SHARDLINE_RETURN_IF_ERROR(Read(*stored[kMaster], stored, begin, count, master.data()));
    }
    if (stored.dtype != dtype) {
      if (reads_master) {
        ops_.refresh({{weight, stored.dtype}, master.as<float>(), count});
      } else {
        ops_.convert({{weight, stored.dtype}, {master.data()}, count});
      }
      ops_.convert({{master.data()}, {weight, dtype}, count});
    }
    if (stored.param.with_weight) {
      SHARDLINE_RETURN_IF_ERROR(
          access.Write({weights_.Shard(id), context_.tiers.weights().disk.get()},
                       begin * SizeOf(dtype), staging_.Slice(0, count * SizeOf(dtype))));
    }
    // A master of zeros takes the weight's value: see RefreshJob.
    if (!GetsMaster(stored)) std::memset(master.data(), 0, master.size());
    return WriteState(id, kMaster, begin, master, access);
  }

  absl::Status ApplyMoments(const Stored& stored, int64_t begin, int64_t count,
                            HostAccess& access) {
    for (const OptimizerState::Array kind : {kFirstMoment, kSecondMoment}) {
      if (!stored.param.with_state || !state_.Find(stored.param.id, kind)) continue;
      const DType dtype = state_.TypeOf(stored.param.id, kind);
      const Buffer values = staging_.Slice(0, BytesOf(dtype, count));
      Elements read;  // Zeros, unless it is stored.
      if (stored[kind] != nullptr) {
        read = {staging_.data() + window_ * kFloatBytes,
                ValuesOf(*stored[kind]).value_or(DType::kFloat32)};
        SHARDLINE_RETURN_IF_ERROR(
            Read(*stored[kind], stored, begin, count, static_cast<char*>(read.data)));
      }
      ops_.convert({read, {values.data(), dtype}, count});
      SHARDLINE_RETURN_IF_ERROR(WriteState(stored.param.id, kind, begin, values, access));
    }
    return absl::OkStatus();
  }

  // If the engine has that array.
  absl::Status WriteState(ParamId id, OptimizerState::Array kind, int64_t begin,
                          const Buffer& values, HostAccess& access) {
    const Location location = state_.Find(id, kind);
    if (!location) return absl::OkStatus();
    return access.Write({location, context_.tiers.state().disk.get()},
                        BytesOf(state_.TypeOf(id, kind), begin), values);
  }

  const Context& context_;
  const Layout& layout_;
  Weights& weights_;
  OptimizerState& state_;
  CheckpointReader& reader_;
  Lockstep& ranks_;
  const VectorOps ops_ = SupportedVectorOps().front();
  std::vector<Stored> stored_;
  int64_t window_ = 0;  // In elements. It is whole blocks of the disk's checksums, in any type.
  Buffer staging_;      // Two windows of fp32.
};

}  // namespace

// Each of the first three steps ends with all ranks agreeing on its outcome, so that no rank
// overwrites a shard while another may still refuse the checkpoint.
// 1. Find and check every array, open its files, and allocate the staging buffer.
// 2. Create the optimizer's arrays that will be filled, and the stream for the copies.
// 3. Each rank reads its own shards, a window at a time, and writes them where they rest. An error
//    here leaves old and new values mixed, so it fails the group.
// 4. The compute stream waits for the copies, and the reduce stream for that. Weights::Publish then
//    gives every rank the other owners' parts.
// 5. Restore the loss scale.
absl::Status Restore(const Context& context, Weights& weights, Optimizer& optimizer,
                     CheckpointReader& reader, const RestoreRequest& request,
                     int64_t staging_bytes) {
  Lockstep ranks(&context.group.all(), "the loading of a checkpoint");
  RestoreJob job(context, weights, optimizer.state(), reader, ranks);
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(job.Prepare(request, staging_bytes)));
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(job.Allocate()));
  absl::StatusOr<HostAccess> access = HostAccess::Create(context);
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(access.status()));

  if (const absl::Status status = ranks.Agree(job.Apply(*access)); !status.ok()) {
    const absl::Status mixed = absl::DataLossError(absl::StrCat(
        status.message(), ". The checkpoint is loaded in part, so the engine cannot go on"));
    context.group.fail(mixed).IgnoreError();  // An earlier failure would not say that.
    return mixed;
  }
  access->Join(context.compute);
  std::vector<ParamId> ids;
  ids.reserve(request.params.size());
  for (const RestoreRequest::Param& param : request.params) ids.push_back(param.id);
  context.reduce.WaitFor(context.compute);
  weights.Publish(ids);

  const Manifest& manifest = reader.manifest();
  if (!request.with_loss_scale) return context.compute.status();
  StepState state = optimizer.step_state();
  if (manifest.has_loss_scale() && context.options.loss_scale().dynamic()) {
    state = {.loss_scale = manifest.loss_scale().scale(),
             .good_steps = manifest.loss_scale().good_steps(),
             .hysteresis = manifest.loss_scale().hysteresis(),
             .futile_skips = manifest.loss_scale().futile_skips()};
  }
  state.steps = manifest.steps();
  return optimizer.SetStepState(state);
}

}  // namespace shardline
