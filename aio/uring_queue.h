#ifndef SHARDLINE_AIO_URING_QUEUE_H_
#define SHARDLINE_AIO_URING_QUEUE_H_

#include <memory>

#include "absl/status/statusor.h"
#include "aio/queue.h"
#include "aio/system_calls.h"

namespace shardline {

// Fails where the kernel or a sandbox refuses io_uring.
absl::StatusOr<std::unique_ptr<Queue>> MakeUringQueue(int depth,
                                                      std::shared_ptr<SystemCalls> calls);

}  // namespace shardline

#endif  // SHARDLINE_AIO_URING_QUEUE_H_
