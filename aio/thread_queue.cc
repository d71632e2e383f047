#include <deque>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "aio/queue.h"
#include "aio/signals.h"

namespace shardline {
namespace {

constexpr size_t kMostThreads = 32;

class ThreadQueue final : public Queue {
 public:
  explicit ThreadQueue(std::shared_ptr<SystemCalls> calls) : calls_(std::move(calls)) {}

  ~ThreadQueue() override {
    {
      const absl::MutexLock lock(&mutex_);
      closed_ = true;
    }
    for (std::thread& thread : threads_) thread.join();
  }

  void Push(int tag, const Operation& operation) override { pushed_.push_back({tag, operation}); }

  void Submit() override {
    const absl::MutexLock lock(&mutex_);
    for (const Job& job : std::exchange(pushed_, {})) {
      if (const int error = Grow(); error != 0 && threads_.empty()) {
        completions_.push_back({job.tag, -error});
      } else {
        jobs_.push_back(job);
        ++unfinished_;
      }
    }
  }

  std::vector<Completion> Wait() override {
    Submit();
    const absl::MutexLock lock(&mutex_, absl::Condition(this, &ThreadQueue::ShouldWake));
    woken_ = false;
    return std::exchange(completions_, {});
  }

  void Wake() override {
    const absl::MutexLock lock(&mutex_);
    woken_ = true;
  }

  // pread and pwrite have no registered form.
  void Register(const Buffer& /*memory*/) override {}
  void Unregister(const Buffer& /*memory*/) override {}

 private:
  struct Job {
    int tag;
    Operation operation;
  };

  bool ShouldWake() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return woken_ || !completions_.empty();
  }
  bool HasOrders() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !jobs_.empty(); }

  // Adds a thread unless one is free. Returns an errno or 0.
  int Grow() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (unfinished_ < threads_.size() || threads_.size() == kMostThreads) return 0;
    try {
      threads_.push_back(StartThreadWithoutSignals([this] { Serve(); }));
    } catch (const std::system_error& error) {
      return error.code().value();
    }
    return 0;
  }

  void Serve() {
    const absl::MutexLock lock(&mutex_);
    while (true) {
      mutex_.Await(absl::Condition(this, &ThreadQueue::HasOrders));
      if (closed_) return;
      const Job job = jobs_.front();
      jobs_.pop_front();
      mutex_.Unlock();
      const int64_t result = calls_->Run(job.operation);
      mutex_.Lock();
      completions_.push_back({job.tag, result});
      --unfinished_;
    }
  }

  const std::shared_ptr<SystemCalls> calls_;
  std::vector<Job> pushed_;
  std::vector<std::thread> threads_;
  absl::Mutex mutex_;
  std::deque<Job> jobs_ ABSL_GUARDED_BY(mutex_);
  std::vector<Completion> completions_ ABSL_GUARDED_BY(mutex_);
  size_t unfinished_ ABSL_GUARDED_BY(mutex_) = 0;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::unique_ptr<Queue> MakeThreadQueue(std::shared_ptr<SystemCalls> calls) {
  return std::make_unique<ThreadQueue>(std::move(calls));
}

}  // namespace shardline
