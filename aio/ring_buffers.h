#ifndef SHARDLINE_AIO_RING_BUFFERS_H_
#define SHARDLINE_AIO_RING_BUFFERS_H_

#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "aio/operation.h"
#include "aio/system_calls.h"
#include "core/device/buffer.h"

namespace shardline {

// The memory that is registered with one io_uring. The kernel keeps to the pages that it found, so
// this keeps their addresses from being reused. What it refuses is left out. Thread-safe.
class RingBuffers {
 public:
  // The ring must be idle, and must outlive all calls.
  RingBuffers(int ring, std::shared_ptr<SystemCalls> calls);

  // Registers `memory` and holds it until Remove. From the first part that the kernel refuses, or
  // that the table has no room for, the rest stays unregistered.
  void Add(const Buffer& memory);
  // Unregisters and lets go of every entry within `memory`. No operation may be using one.
  void Remove(const Buffer& memory);

  // The index of the entry that holds the operation's memory, or -1.
  int Find(const Operation& operation) const;

 private:
  bool Set(int index, const Buffer& memory);

  const int ring_;
  const std::shared_ptr<SystemCalls> calls_;
  bool has_table_;
  mutable absl::Mutex mutex_;
  std::vector<Buffer> entries_ ABSL_GUARDED_BY(mutex_);  // Empty ones are free.
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_RING_BUFFERS_H_
