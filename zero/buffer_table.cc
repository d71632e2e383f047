#include "zero/buffer_table.h"

#include <utility>
#include <vector>

#include "core/status_macros.h"

namespace shardline {

BufferTable::BufferTable(const Context& context, std::string purpose, Extent extent,
                         Precision precision, SharedMemory* shared)
    : context_(context),
      purpose_(std::move(purpose)),
      extent_(extent),
      precision_(precision),
      shared_(shared),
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

  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory, shared_ != nullptr
                                                      ? shared_->Allocate(bytes, purpose_)
                                                      : context_.device.Allocate(bytes, purpose_));
  if (shared_ == nullptr) context_.kernels.Fill(context_.compute, memory.data(), 0, bytes);
  int64_t offset = 0;
  for (const ParamId id : missing) {
    buffers_[id] = memory.Slice(offset, Bytes(id));
    offset += Bytes(id);
  }
  return absl::OkStatus();
}

}  // namespace shardline
