#ifndef SHARDLINE_AIO_QUEUE_H_
#define SHARDLINE_AIO_QUEUE_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/operation.h"
#include "aio/system_calls.h"
#include "core/device/buffer.h"

namespace shardline {

// A back end: it runs operations, in any order. One thread pushes, submits and waits, and any may
// call the rest. It must be empty when it is destroyed.
class Queue {
 public:
  // The tag that an operation was pushed with, and its result: bytes, or minus an errno.
  struct Completion {
    int tag;
    int64_t result;
  };

  virtual ~Queue() = default;

  // `tag` is below the queue's depth, and is not in use. Each push gives exactly one completion.
  virtual void Push(int tag, const Operation& operation) = 0;
  // Starts what was pushed.
  virtual void Submit() = 0;
  // Submits, and sleeps until there are completions or Wake is called. It may return none.
  virtual std::vector<Completion> Wait() = 0;
  // Ends the current Wait, or else the next.
  virtual void Wake() = 0;

  // See Io's methods of these names.
  virtual void Register(const Buffer& memory) = 0;
  virtual void Unregister(const Buffer& memory) = 0;
};

// A queue on io_uring, for `depth` operations. Fails where the kernel or a sandbox refuses that.
absl::StatusOr<std::unique_ptr<Queue>> MakeUringQueue(int depth,
                                                      std::shared_ptr<SystemCalls> calls);
// A queue that makes blocking calls on a pool of threads, which grows to the number in flight.
std::unique_ptr<Queue> MakeThreadQueue(std::shared_ptr<SystemCalls> calls);

}  // namespace shardline

#endif  // SHARDLINE_AIO_QUEUE_H_
