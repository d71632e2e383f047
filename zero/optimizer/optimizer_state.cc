#include "zero/optimizer/optimizer_state.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

bool HasFirstMoment(const Hyperparameters& hyper) { return hyper.moments() >= 1; }
bool HasSecondMoment(const Hyperparameters& hyper) { return hyper.moments() >= 2; }

BufferTable MakeTable(const Context& context, const char* purpose,
                      BufferTable::Precision precision) {
  return {context,   MemoryCategory::kOptimizerState,
          purpose,   BufferTable::Extent::kShard,
          precision, MemoryKindOf(context.layout.state_tier(), /*pinned=*/false)};
}

}  // namespace

OptimizerState::OptimizerState(const Context& context)
    : context_(context),
      masters_(MakeTable(context, "master weights", BufferTable::Precision::kFloat32)),
      first_moments_(MakeTable(context, "first moments", BufferTable::Precision::kOfFirstMoment)),
      second_moments_(
          MakeTable(context, "second moments", BufferTable::Precision::kOfSecondMoment)),
      host_steps_(context.layout.offloads() ? context.layout.size() : 0) {}

absl::Status OptimizerState::Allocate() {
  const auto bytes = static_cast<int64_t>(context_.layout.size() * sizeof(int64_t));
  SHARDLINE_ASSIGN_OR_RETURN(
      device_steps_,
      context_.ledger.Allocate(MemoryCategory::kOptimizerState, bytes, "step counts"));
  context_.kernels.Fill(context_.compute, device_steps_.data(), 0, bytes);
  if (context_.layout.offloads()) {
    SHARDLINE_ASSIGN_OR_RETURN(staged_steps_, context_.device.AllocatePinned(bytes, "step counts"));
  }
  return absl::OkStatus();
}

absl::Status OptimizerState::Ensure(const Hyperparameters& hyper, std::span<const ParamId> ids) {
  // A new master is zero, which the update takes for a weight that was written: see RefreshJob.
  std::vector<ParamId> narrow;
  std::ranges::copy_if(ids, std::back_inserter(narrow),
                       [&](ParamId id) { return context_.layout[id].has_master; });
  SHARDLINE_RETURN_IF_ERROR(masters_.Ensure(narrow));
  if (HasFirstMoment(hyper)) SHARDLINE_RETURN_IF_ERROR(first_moments_.Ensure(ids));
  return HasSecondMoment(hyper) ? second_moments_.Ensure(ids) : absl::OkStatus();
}

Location OptimizerState::ForUpdate(const Hyperparameters& hyper, ParamId id, Array array) const {
  if (array == Array::kMaster) return masters_.Locate(id);
  if (array == Array::kFirstMoment) {
    return HasFirstMoment(hyper) ? first_moments_.Locate(id) : Location();
  }
  return HasSecondMoment(hyper) ? second_moments_.Locate(id) : Location();
}

BufferTable& OptimizerState::TableOf(Array array) {
  if (array == Array::kMaster) return masters_;
  return array == Array::kFirstMoment ? first_moments_ : second_moments_;
}

absl::StatusOr<Location> OptimizerState::Locate(ParamId id, Array array) {
  if (array == Array::kMaster && !context_.layout[id].has_master) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", context_.layout[id].name, "' has no separate master"));
  }
  SHARDLINE_RETURN_IF_ERROR(Ensure(array, {&id, 1}));
  return Find(id, array);
}

absl::Status OptimizerState::Move(ParamId id, Tier tier) {
  for (BufferTable* table : {&masters_, &first_moments_, &second_moments_}) {
    SHARDLINE_RETURN_IF_ERROR(table->Move(id, tier));
  }
  return absl::OkStatus();
}

absl::Status OptimizerState::Unpark() {
  for (const Array array : kArrays) SHARDLINE_RETURN_IF_ERROR(TableOf(array).Unpark());
  return absl::OkStatus();
}

int64_t* OptimizerState::UploadSteps(Stream& stream) {
  std::ranges::copy(host_steps_.all(), staged_steps_.as<int64_t>());
  context_.kernels.Copy(stream, staged_steps_.data(), device_steps_.data(), device_steps_.size());
  return device_steps_.as<int64_t>();
}

int64_t* OptimizerState::steps(ParamId id) {
  return context_.layout.offloads() ? &host_steps_[id]
                                    : device_steps_.as<int64_t>() + static_cast<int>(id);
}

absl::StatusOr<int64_t> OptimizerState::ReadSteps(ParamId id) {
  if (context_.layout.offloads()) return host_steps_[id];
  int64_t count = 0;
  context_.kernels.Copy(context_.compute, steps(id), &count, sizeof(count));
  SHARDLINE_RETURN_IF_ERROR(context_.compute.Synchronize());
  return count;
}

absl::Status OptimizerState::WriteSteps(ParamId id, int64_t count) {
  if (count < 0) return absl::InvalidArgumentError("a step count cannot be negative");
  if (!context_.layout.offloads()) {
    context_.kernels.Copy(context_.compute, &count, steps(id), sizeof(count));
  } else {
    host_steps_[id] = count;
  }
  return context_.compute.Synchronize();
}

}  // namespace shardline
