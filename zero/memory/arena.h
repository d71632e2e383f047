#ifndef SHARDLINE_ZERO_MEMORY_ARENA_H_
#define SHARDLINE_ZERO_MEMORY_ARENA_H_

#include <cstdint>
#include <map>
#include <optional>

namespace shardline {

// First-fit bookkeeping for ranges of one buffer. The same calls give the same answers, so ranks
// that use it to decide on a gather decide alike.
class Arena {
 public:
  explicit Arena(int64_t capacity) : free_{{0, capacity}} {}

  // Returns the offset, or nothing if no gap from `first` on is large enough. `bytes` must be
  // positive.
  std::optional<int64_t> Take(int64_t bytes, int64_t first = 0);
  void Return(int64_t offset, int64_t bytes);

 private:
  std::map<int64_t, int64_t> free_;  // From offset to length.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_MEMORY_ARENA_H_
