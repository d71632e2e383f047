#include "aio/bounce_pool.h"

#include "aio/pinned_memory.h"
#include "core/base/status_macros.h"

namespace shardline {

BouncePool::BouncePool(const IoSettings& settings, Queue& queue)
    : slot_bytes_(SlotBytes(settings)),
      slots_(std::min<int64_t>(settings.depth, kMostBytes / slot_bytes_)),
      queue_(queue) {}

absl::StatusOr<char*> BouncePool::Take() {
  if (!memory_) {
    SHARDLINE_ASSIGN_OR_RETURN(memory_, AllocateLocked(slots_ * slot_bytes_, "the bounce pool"));
    queue_.Register(memory_);
    for (int64_t slot = 0; slot < slots_; ++slot) Return(memory_.data() + slot * slot_bytes_);
  }
  char* slot = free_.back();
  free_.pop_back();
  return slot;
}

}  // namespace shardline
