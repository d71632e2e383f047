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

  BouncePool(const IoSettings& settings, Queue& queue);

  bool CanTake() const { return !memory_ || !free_.empty(); }
  absl::StatusOr<char*> Take();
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
