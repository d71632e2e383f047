#ifndef SHARDLINE_COMM_HEALTH_WATCHDOG_H_
#define SHARDLINE_COMM_HEALTH_WATCHDOG_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "comm/collective/channel.h"
#include "comm/health/failure.pb.h"
#include "core/device/stream.h"

namespace shardline {

// Guards a transport that can neither compare the ranks' calls nor notice a missing rank.
//
// Each rank logs its calls and goes on without waiting, since a comparison before each call would
// hold the host back. Some ten times a second, the ranks' watchdog threads have a heartbeat:
//
// 1. Each gathers every rank's counts of begun and finished calls, and whether that rank has an
//    error, has missed the deadline or is leaving. All have the same data, so all take the same
//    branches below and make the same collectives.
// 2. They compare a digest of the calls that all have begun. If it differs, a bisection finds the
//    first call that does, and the channel lists who called what.
// 3. If a rank has an error or has missed the deadline, they gather each other's failures, and all
//    fail with the same one. A rank's own error comes first, since it may have caused the rest.
// 4. If a rank is leaving or gone, the heartbeat ends. That is no failure until a call of this
//    rank's makes no progress without it.
//
// Either of the things that a heartbeat needs can be held up by the very failure that it should
// end, so each has a thread of its own:
//
// - The *poller* asks the device which calls have finished. The driver may keep it waiting behind
//   another thread's launch, which then only looks like a lack of progress.
// - The *heartbeat* never calls the device. But when its channel fails, the hosts may settle the
//   cause in Python, whose lock a thread that is blocked in a launch may hold.
// - The *guard* needs neither. It fails the rank if a call is unfinished and the heartbeat is
//   stuck.
//
// Thread-safe.
class Watchdog {
 public:
  // How the watchdog reaches the transport. Any thread may call them.
  struct Hooks {
    // Returns the transport's asynchronous error. The poller calls it.
    absl::AnyInvocable<absl::Status()> poll;
    // Returns the failure of the channel's connection, and must not block. The guard calls it.
    absl::AnyInvocable<absl::Status()> connection;
    // Ends the transport's waits. Called once, and must not block.
    absl::AnyInvocable<void(const absl::Status&)> fail;
    // As in HostChannels. The heartbeat calls them.
    absl::AnyInvocable<absl::Status(const absl::Status&)> share;
    absl::AnyInvocable<void(std::string_view)> note_stall;
  };

  // Identifies a logged call.
  struct Ticket {
    int64_t number;
    uint64_t history;  // A digest of all calls up to this one.
  };

  // Collective. It has `channel` to itself. A call may go `timeout` without progress.
  Watchdog(std::unique_ptr<Channel> channel, absl::Duration timeout, Hooks hooks);
  // Tells the other ranks that this one is leaving. Their later calls fail.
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
  // OK until the group has failed.
  absl::Status status() const;

 private:
  struct Call {
    std::string description;
    uint64_t history;
    bool ended = false;
    EventPtr done;
  };
  struct Heartbeat;

  void RunPoller();
  void RunHeartbeat();
  void RunGuard();
  // Returns whether the oldest unfinished call has finished.
  bool PollOldest();
  // Each returns the group's failure, or notes in `absence_` that the heartbeat has ended.
  absl::Status Beat();
  absl::Status Compare(int64_t count);
  absl::Status AgreeOnFailure(const std::vector<Heartbeat>& heartbeats);
  absl::Status CheckAlone();

  absl::Status Timeout(int64_t number, const std::vector<Heartbeat>& heartbeats) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // The oldest unfinished call cannot finish because of `cause`.
  absl::Status HeldUpBy(const absl::Status& cause) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  RankState StateIn(int64_t number) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Heartbeat OwnHeartbeat();
  template <typename T>
  std::vector<T> AllGather(const T& own);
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
  int64_t beats_ ABSL_GUARDED_BY(mutex_) = 0;  // That have ended.

  // The heartbeat's own.
  int64_t last_finished_ = 0;
  int64_t compared_ = 0;
  absl::Duration idle_;  // How long the oldest unfinished call has been so.
  absl::Status absence_;

  absl::Notification stopped_;  // The heartbeat has. The other two threads then end.
  std::thread poller_;
  std::thread heartbeat_;
  std::thread guard_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_HEALTH_WATCHDOG_H_
