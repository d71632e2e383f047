#include "core/cpu/cpu_stream.h"

#include <deque>
#include <random>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "core/base/wait_hook.h"

namespace shardline {
namespace {

class CpuEvent final : public Event {
 public:
  void Reach(absl::Status status) {
    status_ = std::move(status);
    reached_.Notify();
  }

  bool Reached() const override { return reached_.HasBeenNotified(); }

  absl::Status Synchronize() const override {
    while (!reached_.WaitForNotificationWithTimeout(WaitHook::kNap)) WaitHook::Call();
    return status_;
  }

 private:
  absl::Notification reached_;
  absl::Status status_;
};

// Everything but the choice of thread.
class CpuStream : public Stream {
 public:
  void Enqueue(absl::AnyInvocable<absl::Status()> task) final {
    Submit([this, task = std::move(task)]() mutable {
      if (!status().ok()) return;
      Delay();
      absl::Status result;
      try {
        result = task();
      } catch (const std::bad_alloc&) {  // It would end the process.
        result = absl::ResourceExhaustedError("the host is out of memory");
      }
      const absl::MutexLock lock(&status_mutex_);
      status_.Update(std::move(result));
    });
  }

  EventPtr Record() final {
    auto event = std::make_shared<CpuEvent>();
    Submit([this, event] { event->Reach(status()); });
    return event;
  }

  void Wait(EventPtr event) final {
    Enqueue([event = std::move(event)] { return event->Synchronize(); });
  }

  absl::Status status() const final {
    const absl::MutexLock lock(&status_mutex_);
    return status_;
  }

 private:
  virtual void Submit(absl::AnyInvocable<void()> work) = 0;
  virtual void Delay() {}

  mutable absl::Mutex status_mutex_;
  absl::Status status_ ABSL_GUARDED_BY(status_mutex_);
};

class InlineStream final : public CpuStream {
  void Submit(absl::AnyInvocable<void()> work) override { work(); }
};

class QueuedStream final : public CpuStream {
 public:
  QueuedStream(absl::Duration max_delay, uint64_t seed)
      : max_delay_(max_delay), random_(seed), thread_([this] { Drain(); }) {}

  ~QueuedStream() override {
    Submit(nullptr);
    thread_.join();
  }

 private:
  void Submit(absl::AnyInvocable<void()> work) override {
    const absl::MutexLock lock(&mutex_);
    queue_.push_back(std::move(work));
  }

  void Delay() override {
    if (max_delay_ == absl::ZeroDuration()) return;
    absl::SleepFor(max_delay_ * std::uniform_real_distribution<double>()(random_));
  }

  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !queue_.empty(); }

  absl::AnyInvocable<void()> Take() {
    const absl::MutexLock lock(&mutex_, absl::Condition(this, &QueuedStream::HasWork));
    absl::AnyInvocable<void()> work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  void Drain() {
    while (absl::AnyInvocable<void()> work = Take()) work();
  }

  const absl::Duration max_delay_;
  std::mt19937_64 random_;
  absl::Mutex mutex_;
  std::deque<absl::AnyInvocable<void()>> queue_ ABSL_GUARDED_BY(mutex_);  // Null ends the thread.
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Stream> MakeQueuedStream(absl::Duration max_delay, uint64_t seed) {
  return std::make_unique<QueuedStream>(max_delay, seed);
}

std::unique_ptr<Stream> MakeInlineStream() { return std::make_unique<InlineStream>(); }

}  // namespace shardline
