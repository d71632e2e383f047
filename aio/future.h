#ifndef SHARDLINE_AIO_FUTURE_H_
#define SHARDLINE_AIO_FUTURE_H_

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "core/device/stream.h"

namespace shardline {

// When something last moved. Thread-safe.
class ProgressClock {
 public:
  // Says that something has moved now.
  void Touch() { last_ = Clock::now(); }
  // The time since the last Touch, or else since construction.
  absl::Duration IdleTime() const { return absl::FromChrono(Clock::now() - last_.load()); }

 private:
  using Clock = std::chrono::steady_clock;
  std::atomic<Clock::time_point> last_ = Clock::now();
};

// The event of one request. It fails when it is looked at after `timeout` without progress. Until
// the request starts, progress of those ahead of it counts, which `queue_progress` shows.
// Thread-safe.
class Future final : public Event {
 public:
  // `action` ends the sentence "cannot ...".
  Future(std::string action, absl::Duration timeout, std::shared_ptr<ProgressClock> queue_progress);

  // An event that is reached already, with `status`.
  static EventPtr Finished(const absl::Status& status);

  const std::string& action() const { return action_; }

  // Marks the request as started, and restarts its deadline and those of the requests that wait.
  void Progress();
  // Only the first call counts.
  void Finish(const absl::Status& status) const;
  // Unlike Reached, it does not look at the deadline.
  bool finished() const;

  // Sleeps for at most `duration`, and returns Reached().
  bool Await(absl::Duration duration) const;

  bool Reached() const override;
  absl::Status Synchronize() const override;

 private:
  const std::string action_;
  const absl::Duration timeout_;
  const std::shared_ptr<ProgressClock> queue_progress_;
  ProgressClock own_;
  std::atomic<bool> started_ = false;
  mutable absl::Mutex mutex_;
  mutable bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  mutable absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_FUTURE_H_
