#ifndef SHARDLINE_ZERO_LAYOUT_ARENA_SIZE_H_
#define SHARDLINE_ZERO_LAYOUT_ARENA_SIZE_H_

#include <algorithm>
#include <cstdint>

#include "core/base/math.h"
#include "zero/layout/layout.h"

namespace shardline {

// The memory through which the sharded weights that are not kept pass.
struct ArenaSize {
  // Room for `prefetch` elements and the largest weight beside them, or for all if that is less.
  ArenaSize(const Layout& layout, int64_t prefetch, const ParamSet& kept) {
    int64_t total = 0;
    int64_t element_bytes = 0;
    for (const ParamId id : layout.ids()) {
      if (!layout[id].sharded || kept.Has(id)) continue;
      total += layout.WholeBytes(id);
      largest = std::max(largest, layout.WholeBytes(id));
      element_bytes = std::max(element_bytes, SizeOf(layout[id].dtype));
    }
    bytes = std::min(total, std::clamp<int64_t>(prefetch, 0, total) * element_bytes + largest);
  }

  // Weights up to this size keep out of the largest one's room, since a bias is held while its
  // weight comes. If they find no other, they get memory of their own.
  int64_t small() const { return std::min(largest / 16, kMiB); }

  int64_t bytes = 0;
  int64_t largest = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_ARENA_SIZE_H_
