#ifndef SHARDLINE_AIO_THREAD_QUEUE_H_
#define SHARDLINE_AIO_THREAD_QUEUE_H_

#include <memory>

#include "aio/queue.h"
#include "aio/system_calls.h"

namespace shardline {

// Makes blocking calls on a pool of threads, which grows to the number in flight.
std::unique_ptr<Queue> MakeThreadQueue(std::shared_ptr<SystemCalls> calls);

}  // namespace shardline

#endif  // SHARDLINE_AIO_THREAD_QUEUE_H_
