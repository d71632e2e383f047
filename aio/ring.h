#ifndef SHARDLINE_AIO_RING_H_
#define SHARDLINE_AIO_RING_H_

#include <liburing.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/system_calls.h"
#include "core/base/file_descriptor.h"
#include "core/device/buffer.h"

namespace shardline {

// An io_uring for liburing's inline functions, which fill and drain it. What liburing's shared
// library would do is done here through SystemCalls, so that tests can fail it and no liburing.so
// is needed. For one thread at a time.
class Ring {
 public:
  // Fails unless an operation gets through.
  static absl::StatusOr<std::unique_ptr<Ring>> Create(int entries,
                                                      std::shared_ptr<SystemCalls> calls);

  // For liburing's inline functions only. It lives as long as this object.
  io_uring* get() { return &ring_; }
  int fd() const { return fd_.get(); }

  // Submits the prepared entries. If it takes all of them, it then waits for `wait_for`
  // completions. Returns how many it took, or minus an errno.
  int Enter(unsigned wait_for);

  // Takes back the entries that the kernel has not taken, and returns their user data.
  std::vector<uint64_t> Withdraw();

 private:
  Ring() = default;

  absl::StatusOr<Buffer> Map(int64_t offset, int64_t bytes);
  absl::Status Attach(const io_uring_params& params);

  std::shared_ptr<SystemCalls> calls_;
  FileDescriptor fd_;
  Buffer queues_;
  Buffer entries_;
  io_uring ring_ = {};
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_RING_H_
