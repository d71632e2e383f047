#ifndef SHARDLINE_COMM_HEALTH_WATCHDOG_H_
#define SHARDLINE_COMM_HEALTH_WATCHDOG_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "comm/collective/channel.h"
#include "core/device/stream.h"

namespace shardline {

// Guards a transport that can neither compare the ranks' calls nor notice a missing rank.
//
// Each rank logs its calls and goes on without waiting. On a thread of its own the watchdog meets
// the other ranks' in a heartbeat, some ten times a second. There they compare their logs and
// share their errors, so that all fail with the same cause. Thread-safe.
class Watchdog {
 public:
  struct Hooks {
    // Returns the transport's asynchronous error. Called before each heartbeat.
    absl::AnyInvocable<absl::Status()> poll;
    // Ends the transport's waits. Called once, and must not block.
    absl::AnyInvocable<void(const absl::Status&)> fail;
  };

  struct Ticket {
    int64_t number;
    uint64_t history;  // A digest of all calls up to this one.
  };

  // Collective. It has `channel` to itself. A call may go `timeout` without progress.
  Watchdog(std::unique_ptr<Channel> channel, absl::Duration timeout, Hooks hooks);
  // Takes leave of the other ranks, whose later calls fail.
  ~Watchdog();

  // Logs a call before it is made.
  Ticket Begin(std::string description);
  // The call has returned. Its work goes on until `done`, if that is not null.
  void End(const Ticket& ticket, EventPtr done = nullptr);

  // Tells the other ranks of an error, and returns the group's failure, which may have a deeper
  // cause. It waits a few seconds at most.
  absl::Status Report(const absl::Status& error);
  // Fails this rank at once.
  void Fail(const absl::Status& cause);
  absl::Status status() const;

 private:
  struct Call {
    std::string description;
    uint64_t history;
    bool ended = false;
    EventPtr done;
  };
  struct Pulse;

  void Run();
  // Each returns the group's failure, or notes in `absence_` that the ranks can meet no more.
  absl::Status Beat();
  absl::Status Compare(int64_t count);
  absl::Status Explain(const std::vector<Pulse>& pulses);
  absl::Status CheckAlone();

  Pulse TakePulse();
  template <typename T>
  std::vector<T> Meet(const T& own);
  int64_t begun() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return first_ + std::ssize(log_); }
  const Call& call(int64_t number) const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return log_[number - first_];
  }

  const std::unique_ptr<Channel> channel_;
  const absl::Duration timeout_;
  const absl::Duration period_;
  Hooks hooks_;

  mutable absl::Mutex mutex_;
  std::deque<Call> log_ ABSL_GUARDED_BY(mutex_);  // Holds all that is unfinished or not compared.
  int64_t first_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t finished_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t history_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);  // This rank's own.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;

  // The thread's own.
  int64_t compared_ = 0;
  absl::Duration idle_;  // How long the oldest unfinished call has been so.
  absl::Status absence_;

  absl::Notification stopped_;
  std::thread thread_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_HEALTH_WATCHDOG_H_
