#include "zero/buffer_table.h"

#include <utility>
#include <vector>

#include "core/status_macros.h"

namespace shardline {

BufferTable::BufferTable(const Context& context, Holding holding, std::string purpose,
                         Extent extent, Precision precision, Place place)
    : context_(context),
      holding_(holding),
      purpose_(std::move(purpose)),
      extent_(extent),
      precision_(precision),
      place_(place),
      buffers_(context.layout.size()) {}

DType BufferTable::Type(ParamId id) const {
  return precision_ == Precision::kFloat32 ? DType::kFloat32 : context_.layout[id].dtype;
}

int64_t BufferTable::Bytes(ParamId id) const {
  const int shards = extent_ == Extent::kWhole ? context_.layout.owners() : 1;
  return shards * context_.layout[id].shard_numel * SizeOf(Type(id));
}

absl::Status BufferTable::Ensure(std::span<const ParamId> ids) {
  std::vector<ParamId> missing;
  int64_t bytes = 0;
  for (const ParamId id : ids) {
    if (buffers_[id]) continue;
    missing.push_back(id);
    bytes += Bytes(id);
  }
  if (missing.empty()) return absl::OkStatus();

  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory,
                             AllocateIn(place_, context_, holding_, bytes, purpose_));
  if (place_ != Place::kShared) context_.kernels.Fill(context_.compute, memory.data(), 0, bytes);
  int64_t offset = 0;
  for (const ParamId id : missing) {
    buffers_[id] = memory.Slice(offset, Bytes(id));
    offset += Bytes(id);
  }
  return absl::OkStatus();
}

absl::StatusOr<Buffer> AllocateIn(BufferTable::Place place, const Context& context, Holding holding,
                                  int64_t bytes, std::string_view purpose) {
  if (place == BufferTable::Place::kDevice) return context.ledger.Allocate(holding, bytes, purpose);
  return context.ledger.Allocate(holding, bytes, purpose, [&](int64_t size, std::string_view name) {
    return place == BufferTable::Place::kShared
               ? context.group.shared_memory->Allocate(size, name)
               : context.group.symmetric_memory->Allocate(size, name);
  });
}

}  // namespace shardline
