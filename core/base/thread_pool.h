#ifndef SHARDLINE_CORE_BASE_THREAD_POOL_H_
#define SHARDLINE_CORE_BASE_THREAD_POOL_H_

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

namespace shardline {

// Runs loops on `threads` threads, the calling one included. Thread-safe.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  // Joins the threads. No loop may be running.
  ~ThreadPool();

  // Calls body(0) to body(count - 1) and returns when all are done. If the pool is busy with
  // another loop, the caller does the work alone.
  void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> body);

 private:
  struct Loop {
    int64_t count;
    absl::FunctionRef<void(int64_t)> body;
    std::atomic<int64_t> next = 0;

    void Run();
  };

  bool Offer(Loop* loop);
  void Help();

  absl::Mutex mutex_;
  Loop* loop_ ABSL_GUARDED_BY(mutex_) = nullptr;
  int helpers_ ABSL_GUARDED_BY(mutex_) = 0;  // The workers inside `loop_`.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_THREAD_POOL_H_
