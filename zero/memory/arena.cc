#include "zero/memory/arena.h"

#include <algorithm>
#include <iterator>

namespace shardline {

std::optional<int64_t> Arena::Take(int64_t bytes, int64_t first) {
  const auto gap = std::ranges::find_if(
      free_, [&](const auto& g) { return g.first + g.second >= std::max(g.first, first) + bytes; });
  if (gap == free_.end()) return std::nullopt;
  const auto [start, length] = *gap;
  const int64_t offset = std::max(start, first);
  free_.erase(gap);
  if (offset > start) free_[start] = offset - start;
  if (start + length > offset + bytes) free_[offset + bytes] = start + length - offset - bytes;
  return offset;
}

void Arena::Return(int64_t offset, int64_t bytes) {
  if (const auto after = free_.extract(offset + bytes)) bytes += after.mapped();
  const auto next = free_.lower_bound(offset);
  if (next != free_.begin()) {
    auto& [start, length] = *std::prev(next);
    if (start + length == offset) {
      length += bytes;
      return;
    }
  }
  free_[offset] = bytes;
}

}  // namespace shardline
