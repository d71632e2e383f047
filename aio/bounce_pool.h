#ifndef SHARDLINE_AIO_BOUNCE_POOL_H_
#define SHARDLINE_AIO_BOUNCE_POOL_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/queue.h"
#include "aio/settings.h"
#include "core/base/math.h"
#include "core/device/buffer.h"

namespace shardline {

// One worker's aligned slots, for memory that direct I/O cannot reach. It holds no memory until the
// first Take. For one thread.
class BouncePool {
 public:
  static constexpr int64_t kMostBytes = 16 * kMiB;

  // With several slots, one is copied while the disk has the others.
  static int64_t SlotBytes(const IoSettings& settings) {
    return std::min(settings.block_bytes, kMostBytes / 4);
  }

  // It registers its memory with `queue`, which must outlive it.
  BouncePool(const IoSettings& settings, Queue& queue);

  // Whether a slot is free, or the pool is still to be allocated.
  bool CanTake() const { return !memory_ || !free_.empty(); }
  // A slot of SlotBytes. CanTake must be true. It fails only if the pool cannot be allocated.
  absl::StatusOr<char*> Take();
  // Frees a slot from Take. No operation may be using it.
  void Return(char* slot) { free_.push_back(slot); }

 private:
  const int64_t slot_bytes_;
  const int64_t slots_;
  Queue& queue_;
  Buffer memory_;
  std::vector<char*> free_;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_BOUNCE_POOL_H_
