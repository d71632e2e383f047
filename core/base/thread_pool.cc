#include "core/base/thread_pool.h"

#include <algorithm>
#include <system_error>

namespace shardline {

void ThreadPool::Loop::Run() {
  for (int64_t index = next++; index < count; index = next++) body(index);
}

ThreadPool::ThreadPool(int threads) {
  workers_.reserve(std::max(threads, 0));
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { Help(); });
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads do as well.
  }
}

ThreadPool::~ThreadPool() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  for (std::thread& worker : workers_) worker.join();
}

bool ThreadPool::Offer(Loop* loop) {
  const absl::MutexLock lock(&mutex_);
  if (loop_ != nullptr) return false;
  loop_ = loop;
  return true;
}

void ThreadPool::ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> body) {
  Loop loop{count, body};
  const bool shared = count > 1 && !workers_.empty() && Offer(&loop);
  loop.Run();
  if (!shared) return;
  const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return helpers_ == 0; };
  const absl::MutexLock lock(&mutex_, absl::Condition(&idle));
  loop_ = nullptr;
}

void ThreadPool::Help() {
  const auto wanted = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || (loop_ != nullptr && loop_->next < loop_->count);
  };
  while (true) {
    Loop* loop = nullptr;
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(&wanted));
      if (stopping_) return;
      loop = loop_;
      ++helpers_;
    }
    loop->Run();
    const absl::MutexLock lock(&mutex_);
    --helpers_;
  }
}

}  // namespace shardline
