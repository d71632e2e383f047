#include "zero/weights/secondary_shards.h"

#include <algorithm>

#include "core/base/status_macros.h"
#include "zero/state/buffer_table.h"

namespace shardline {

absl::Status SecondaryShards::Allocate() {
  const Layout& layout = context_.layout;
  int64_t bytes = 0;
  for (const ParamId id : layout.ids()) bytes += layout.SecondaryBytes(id);
  if (bytes == 0 || allocated_) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer memory, AllocateIn(MemoryKindOf(layout.weight_tier(), /*pinned=*/true), context_,
                                      MemoryCategory::kWeightShards, bytes, "secondary shards"));
  int64_t offset = 0;
  for (const ParamId id : layout.ids()) {
    const int64_t size = layout.SecondaryBytes(id);
    if (size > 0) shards_[id] = memory.Slice(offset, size);
    offset += size;
  }
  allocated_ = true;
  return absl::OkStatus();
}

void SecondaryShards::Free() {
  if (context_.layout.weight_tier() != Tier::DEVICE) return;
  std::ranges::fill(shards_.all(), Buffer());
  valid_.Clear();
  allocated_ = false;
}

Collective::Array SecondaryShards::Fetch(ParamId id, char* whole) const {
  const Buffer& shard = shards_[id];
  if (context_.layout.weight_tier() == Tier::DEVICE) return {shard.data(), whole, shard.size()};
  context_.kernels.Copy(context_.gather, shard.data(), whole + OffsetOf(id), shard.size());
  return {whole + OffsetOf(id), whole, shard.size()};
}

void SecondaryShards::Keep(ParamId id, const char* whole) {
  const Buffer& shard = shards_[id];
  if (!shard) return;
  context_.kernels.Copy(context_.gather, whole + OffsetOf(id), shard.data(), shard.size());
  valid_.Add(id);
}

void SecondaryShards::Overwrite(ParamId id, const char* whole) const {
  if (!Has(id)) return;
  const Buffer& shard = shards_[id];
  context_.kernels.Copy(context_.compute, whole + OffsetOf(id), shard.data(), shard.size());
}

void SecondaryShards::Invalidate(std::span<const ParamId> ids) {
  for (const ParamId id : ids) valid_.Remove(id);
}

}  // namespace shardline
