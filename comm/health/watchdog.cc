#include "comm/health/watchdog.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/collective/exchange.h"
#include "core/base/fingerprint.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

constexpr const char* kLabel = "the heartbeat";

// For the other ranks to answer a report or a farewell.
constexpr absl::Duration kAnswerTime = absl::Seconds(3);
// For a call to finish that a departed rank has done its part of.
constexpr absl::Duration kLastCallTime = absl::Seconds(1);

using Text = std::array<char, 512>;

}  // namespace

struct Watchdog::Pulse {
  int64_t begun;
  int64_t finished;
  int32_t has_error;
  int16_t overdue;
  int16_t leaving;
};

// A heartbeat costs each rank time in proportion to their number.
Watchdog::Watchdog(std::unique_ptr<Channel> channel, absl::Duration timeout, Hooks hooks)
    : channel_(std::move(channel)),
      timeout_(timeout),
      period_(absl::Milliseconds(std::max(100, 5 * channel_->size()))),
      hooks_(std::move(hooks)),
      thread_([this] { Run(); }) {}

Watchdog::~Watchdog() {
  {
    const absl::MutexLock lock(&mutex_);
    leaving_ = true;
  }
  if (!stopped_.WaitForNotificationWithTimeout(period_ + kAnswerTime)) channel_->Abort();
  thread_.join();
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

void Watchdog::Run() {
  while (true) {
    {
      const auto urgent = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
        return leaving_ || !error_.ok() || !failure_.ok();
      };
      const absl::MutexLock lock(&mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(&urgent), period_);
      if (!failure_.ok() || (leaving_ && !absence_.ok())) break;
    }
    if (const absl::Status verdict = absence_.ok() ? Beat() : CheckAlone(); !verdict.ok()) {
      Fail(verdict);
    }
  }
  stopped_.Notify();
}

Watchdog::Pulse Watchdog::TakePulse() {
  const absl::Status polled = hooks_.poll();
  const absl::MutexLock lock(&mutex_);
  error_.Update(polled);
  const int64_t before = finished_;
  for (; finished_ < begun(); ++finished_) {
    const Call& oldest = call(finished_);
    if (!oldest.ended || (oldest.done != nullptr && !oldest.done->Reached())) break;
  }
  for (; first_ < std::min(finished_, compared_); ++first_) log_.pop_front();
  // Counted in heartbeats, so that a job that was suspended does not time out on waking.
  idle_ = finished_ > before || finished_ == begun() ? absl::ZeroDuration() : idle_ + period_;
  return {begun(), finished_, !error_.ok(), idle_ >= timeout_ + period_, leaving_};
}

// Returns nothing once a rank is absent.
template <typename T>
std::vector<T> Watchdog::Meet(const T& own) {
  if (!absence_.ok()) return {};
  absl::StatusOr<std::vector<T>> all = Exchange<T>(*channel_, kLabel, {&own, 1});
  absence_ = all.status();
  return std::move(all).value_or(std::vector<T>());
}

absl::Status Watchdog::Beat() {
  const std::vector<Pulse> pulses = Meet(TakePulse());
  if (pulses.empty()) return absl::OkStatus();
  SHARDLINE_RETURN_IF_ERROR(Compare(std::ranges::min(pulses, {}, &Pulse::begun).begun));
  if (std::ranges::any_of(pulses, [](const Pulse& p) { return p.has_error || p.overdue; })) {
    return Explain(pulses);
  }
  if (const auto gone = std::ranges::find(pulses, 1, &Pulse::leaving); gone != pulses.end()) {
    absence_ = absl::UnavailableError(
        absl::StrCat("rank ", gone - pulses.begin(), " exited or closed its connection"));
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
    const std::vector<uint64_t> histories = Meet(copy(calls - 1).history);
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

absl::Status Watchdog::Explain(const std::vector<Pulse>& pulses) {
  Text own = {};
  {
    const absl::MutexLock lock(&mutex_);
    std::string_view text = error_.message();
    if (error_.ok() && finished_ < begun()) text = call(finished_).description;
    text.copy(own.data(), own.size() - 1);
  }
  const std::vector<Text> texts = Meet(own);
  if (texts.empty()) return absl::OkStatus();

  std::vector<std::string> errors;
  for (size_t rank = 0; rank < pulses.size() && errors.size() < 4; ++rank) {
    if (pulses[rank].has_error)
      errors.push_back(absl::StrCat("on rank ", rank, ": ", texts[rank].data()));
  }
  if (!errors.empty()) return absl::InternalError(absl::StrJoin(errors, "; "));

  const auto waiter = std::ranges::find(pulses, 1, &Pulse::overdue);
  std::vector<size_t> absent;
  for (size_t rank = 0; rank < pulses.size(); ++rank) {
    if (pulses[rank].begun <= waiter->finished) absent.push_back(rank);
  }
  return absl::DeadlineExceededError(absl::StrCat(
      "rank ", waiter - pulses.begin(), " waited ", absl::ToDoubleSeconds(timeout_), " s in ",
      texts[waiter - pulses.begin()].data(), ": ",
      absent.empty() ? "every rank has launched it, so a GPU or a link has stalled"
                     : absl::StrCat("rank ", absl::StrJoin(absent, ", "), " did not arrive")));
}

// A rank's absence is no failure until this one needs it.
absl::Status Watchdog::CheckAlone() {
  const Pulse pulse = TakePulse();
  if (!pulse.has_error && idle_ <= kLastCallTime) return absl::OkStatus();
  const absl::MutexLock lock(&mutex_);
  if (finished_ == begun()) return error_;
  return {absence_.code(), absl::StrCat(absence_.message(), "; rank ", channel_->rank(),
                                        " needs it for ", call(finished_).description)};
}

}  // namespace shardline
