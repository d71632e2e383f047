#include "comm/health/watchdog.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "comm/collective/exchange.h"
#include "comm/health/failure.h"
#include "core/base/fingerprint.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

constexpr const char* kLabel = "the heartbeat";

// For the other ranks to answer a rank that has an error or is leaving.
constexpr absl::Duration kAnswerTime = absl::Seconds(3);
// For a call to finish that a departed rank has done its part of.
constexpr absl::Duration kLastCallTime = absl::Seconds(1);

// For a call on the device to count as waiting for other ranks.
constexpr absl::Duration kStallTime = absl::Seconds(1);

// Between the looks of the poller, and of the guard.
constexpr absl::Duration kLookTime = absl::Milliseconds(50);
// For the hosts to agree on the cause of a failure.
constexpr absl::Duration kVoteTime = absl::Seconds(10);

// How many ranks' own errors a failure lists.
constexpr int kMostErrors = 4;

struct SerializedFailure {
  size_t size;
  std::array<char, 4096> bytes;
};

}  // namespace

struct Watchdog::Heartbeat {
  int64_t begun;
  int64_t finished;
  int32_t has_error;
  int16_t overdue;
  int16_t leaving;
};

// A heartbeat costs each rank a little time in proportion to their number.
Watchdog::Watchdog(std::unique_ptr<Channel> channel, absl::Duration timeout, Hooks hooks)
    : channel_(std::move(channel)),
      timeout_(timeout),
      period_(absl::Milliseconds(std::max(100, channel_->size()))),
      hooks_(std::move(hooks)),
      poller_([this] { RunPoller(); }),
      heartbeat_([this] { RunHeartbeat(); }),
      guard_([this] { RunGuard(); }) {}

Watchdog::~Watchdog() {
  {
    const absl::MutexLock lock(&mutex_);
    leaving_ = true;
  }
  if (!stopped_.WaitForNotificationWithTimeout(period_ + kAnswerTime)) channel_->Abort();
  for (std::thread* thread : {&heartbeat_, &poller_, &guard_}) thread->join();
}

Watchdog::Ticket Watchdog::Begin(std::string description) {
  const absl::MutexLock lock(&mutex_);
  history_ = Fingerprint(std::as_bytes(std::span(description)), history_ + 1);
  log_.push_back({std::move(description), history_});
  return {begun() - 1, history_};
}

void Watchdog::End(const Ticket& ticket, EventPtr done) {
  const absl::MutexLock lock(&mutex_);
  log_[ticket.number - first_].ended = true;
  log_[ticket.number - first_].done = std::move(done);
}

absl::Status Watchdog::Report(const absl::Status& error) {
  {
    const absl::MutexLock lock(&mutex_);
    error_.Update(error);
  }
  stopped_.WaitForNotificationWithTimeout(period_ + kAnswerTime);
  Fail(error);
  return status();
}

void Watchdog::Fail(const absl::Status& cause) {
  const absl::MutexLock lock(&mutex_);
  if (!failure_.ok()) return;
  failure_ = cause;
  hooks_.fail(cause);
}

absl::Status Watchdog::status() const {
  const absl::MutexLock lock(&mutex_);
  return failure_;
}

void Watchdog::RunPoller() {
  while (!stopped_.WaitForNotificationWithTimeout(kLookTime) && status().ok()) {
    while (PollOldest()) continue;
    const absl::Status polled = hooks_.poll();
    const absl::MutexLock lock(&mutex_);
    error_.Update(polled);
  }
}

bool Watchdog::PollOldest() {
  EventPtr done;
  {
    const absl::MutexLock lock(&mutex_);
    if (finished_ == begun() || !call(finished_).ended) return false;
    done = call(finished_).done;
  }
  if (done != nullptr && !done->Reached()) return false;
  const absl::MutexLock lock(&mutex_);
  ++finished_;
  return true;
}

// Times are counted in looks, so that a job that was suspended does not time out on waking.
void Watchdog::RunGuard() {
  int64_t seen = 0;
  absl::Duration silent;  // Since the last heartbeat.
  absl::Duration broken;  // The part of that in which the connection had failed.
  while (!stopped_.WaitForNotificationWithTimeout(kLookTime)) {
    const absl::Status connection = hooks_.connection();
    absl::Status failure;
    {
      const absl::MutexLock lock(&mutex_);
      if (std::exchange(seen, beats_) != beats_) silent = broken = absl::ZeroDuration();
      silent += kLookTime;
      if (!connection.ok()) broken += kLookTime;
      const bool is_stuck = broken > period_ + kVoteTime || silent > period_ + timeout_ + kVoteTime;
      if (!is_stuck || finished_ == begun()) continue;
      failure = connection.ok() ? Timeout(finished_, {}) : HeldUpBy(connection);
    }
    return Fail(failure);
  }
}

void Watchdog::RunHeartbeat() {
  while (true) {
    {
      const auto urgent = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
        return leaving_ || !error_.ok() || !failure_.ok();
      };
      const absl::MutexLock lock(&mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(&urgent), period_);
      if (!failure_.ok() || (leaving_ && !absence_.ok())) break;
    }
    if (const absl::Status failure = absence_.ok() ? Beat() : CheckAlone(); !failure.ok()) {
      // Another failure may have come first, and only a timeout can have a deeper cause.
      const absl::Status shared = hooks_.share(failure);
      Fail(absl::IsDeadlineExceeded(failure) ? shared : failure);
    }
    const absl::MutexLock lock(&mutex_);
    ++beats_;
  }
  stopped_.Notify();
}

Watchdog::Heartbeat Watchdog::OwnHeartbeat() {
  const absl::MutexLock lock(&mutex_);
  const int64_t before = std::exchange(last_finished_, finished_);
  for (; first_ < std::min(finished_, compared_); ++first_) log_.pop_front();
  // Counted in heartbeats, so that a job that was suspended does not time out on waking.
  idle_ = finished_ > before || finished_ == begun() ? absl::ZeroDuration() : idle_ + period_;
  const bool stalls = idle_ >= kStallTime && call(finished_).done != nullptr;
  hooks_.note_stall(stalls ? call(finished_).description : "");
  return {begun(), finished_, !error_.ok(), idle_ >= timeout_ + period_, leaving_};
}

// Returns nothing once a rank is absent.
template <typename T>
std::vector<T> Watchdog::AllGather(const T& own) {
  if (!absence_.ok()) return {};
  absl::StatusOr<std::vector<T>> all = Exchange<T>(*channel_, kLabel, {&own, 1});
  absence_ = all.status();
  return std::move(all).value_or(std::vector<T>());
}

absl::Status Watchdog::Beat() {
  const std::vector<Heartbeat> heartbeats = AllGather(OwnHeartbeat());
  if (heartbeats.empty()) return absl::OkStatus();
  SHARDLINE_RETURN_IF_ERROR(Compare(std::ranges::min(heartbeats, {}, &Heartbeat::begun).begun));
  if (std::ranges::any_of(heartbeats,
                          [](const Heartbeat& h) { return h.has_error || h.overdue; })) {
    return AgreeOnFailure(heartbeats);
  }
  if (const auto gone = std::ranges::find(heartbeats, 1, &Heartbeat::leaving);
      gone != heartbeats.end()) {
    const int rank = channel_->job_rank(static_cast<int>(gone - heartbeats.begin()));
    absence_ = ToStatus(MakeFailure(Failure::EXIT, rank));
    idle_ = absl::ZeroDuration();
  }
  return absl::OkStatus();
}

// All ranks have begun `count` calls. If those differ, a bisection finds the first that does.
absl::Status Watchdog::Compare(int64_t count) {
  const auto copy = [&](int64_t number) {
    const absl::MutexLock lock(&mutex_);
    return Call{call(number).description, call(number).history};
  };
  const auto agree = [&](int64_t calls) {
    const std::vector<uint64_t> histories = AllGather(copy(calls - 1).history);
    return std::ranges::all_of(histories, [&](uint64_t h) { return h == histories.front(); });
  };
  if (count == compared_ || agree(count)) {
    compared_ = count;
    return absl::OkStatus();
  }
  while (count - compared_ > 1) {
    const int64_t middle = (compared_ + count) / 2;
    (agree(middle) ? compared_ : count) = middle;
  }
  SHARDLINE_RETURN_IF_ERROR(absence_);
  const Call first = copy(compared_);
  return channel_->Run({.label = first.description, .history = first.history});
}

absl::Status Watchdog::AgreeOnFailure(const std::vector<Heartbeat>& heartbeats) {
  SerializedFailure own = {};
  {
    const absl::MutexLock lock(&mutex_);
    const Heartbeat& sent = heartbeats[channel_->rank()];
    const bool late = sent.overdue && std::ranges::none_of(heartbeats, &Heartbeat::has_error);
    own.size =
        SerializeFailure(late ? Timeout(sent.finished, heartbeats) : error_, own.bytes.size())
            .copy(own.bytes.data(), own.bytes.size());
  }
  const std::vector<SerializedFailure> all = AllGather(own);
  absl::Status first;
  Failure errors = MakeFailure(Failure::ERROR);
  errors.set_code(static_cast<int>(absl::StatusCode::kInternal));
  for (int rank = 0; rank < std::ssize(all) && errors.ranks_size() < kMostErrors; ++rank) {
    const absl::Status status = ParseFailure({all[rank].bytes.data(), all[rank].size});
    first.Update(status);
    if (status.ok() || FailureOf(status).kind() != Failure::ERROR) continue;
    (*errors.add_ranks() = StateOf(channel_->job_rank(rank))).set_error(status.message());
  }
  return errors.ranks().empty() ? first : ToStatus(errors);
}

// This rank's call `number` is overdue.
absl::Status Watchdog::Timeout(int64_t number, const std::vector<Heartbeat>& heartbeats) const {
  std::vector<int> absent;
  for (int rank = 0; rank < std::ssize(heartbeats); ++rank) {
    if (heartbeats[rank].begun <= number) absent.push_back(channel_->job_rank(rank));
  }
  Failure failure =
      MakeFailure(absent.empty() ? Failure::DEVICE_TIMEOUT : Failure::TIMEOUT, absent);
  *failure.mutable_waiter() = StateIn(number);
  failure.set_timeout_s(absl::ToDoubleSeconds(timeout_));
  return ToStatus(failure);
}

// A rank's absence is no failure until this one needs it.
absl::Status Watchdog::CheckAlone() {
  const Heartbeat heartbeat = OwnHeartbeat();
  if (!heartbeat.has_error && idle_ <= kLastCallTime) return absl::OkStatus();
  const absl::MutexLock lock(&mutex_);
  return finished_ == begun() ? error_ : HeldUpBy(absence_);
}

absl::Status Watchdog::HeldUpBy(const absl::Status& cause) const {
  Failure failure = FailureOf(cause);
  *failure.mutable_needed_by() = StateIn(finished_);
  return ToStatus(failure);
}

RankState Watchdog::StateIn(int64_t number) const {
  return StateOf(channel_->job_rank(channel_->rank()), call(number).description);
}

}  // namespace shardline
