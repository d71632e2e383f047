#include "zero/state/ranges.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace shardline {
namespace {

// A name may quote a parameter's, and torch writes it into JSON as it is.
std::string RangeName(std::string_view name) {
  std::string full = absl::StrCat("shardline::", name);
  const auto needs_escape = [](char c) { return c == '"' || c == '\\' || absl::ascii_iscntrl(c); };
  std::ranges::replace_if(full, needs_escape, '_');
  return full;
}

}  // namespace

std::string Ranges::Sized(std::string_view what, int64_t bytes, std::string_view label) {
  return absl::StrCat(what, " ", bytes, " B", label.empty() ? "" : ", ", label);
}

Ranges::Range Ranges::OfCall(std::string_view name) {
  return active() ? Range(profiler_->Open(RangeName(name))) : Range();
}

Ranges::Range Ranges::OnDevice(Stream& stream, Name name) {
  if (!active()) return Range();
  const auto lane = lanes_.find(&stream);
  if (lane == lanes_.end() || profiler_->recording() == nullptr) return OfCall(name());
  return OnThread(stream, lane->second, name);
}

Ranges::Range Ranges::OnThread(Stream& thread, std::string_view lane, Name name) {
  const std::shared_ptr<void> recording = active() ? profiler_->recording() : nullptr;
  if (recording == nullptr) return Range();
  const auto waiting = std::make_shared<Waiting>(
      Waiting{recording, {.lane = std::string(lane), .name = RangeName(name())}});
  thread.Enqueue([waiting] {
    waiting->span.begin = absl::Now();
    return absl::OkStatus();
  });
  return Range([this, &thread, waiting] {
    thread.Enqueue([this, waiting] {
      waiting->span.end = absl::Now();
      Leave(std::move(*waiting));
      return absl::OkStatus();
    });
  });
}

void Ranges::AddEnded(std::string_view lane, std::string_view name, absl::Duration length) {
  if (!active()) return;
  const absl::Time now = absl::Now();
  Leave({profiler_->recording(), {std::string(lane), RangeName(name), now - length, now}});
}

void Ranges::Leave(Waiting waiting) {
  const absl::MutexLock lock(&mutex_);
  waiting_.push_back(std::move(waiting));
  any_waiting_ = true;
}

void Ranges::Deliver() {
  if (!any_waiting_) return;
  const std::shared_ptr<void> recording = profiler_->recording();
  std::vector<Profiler::Span> spans;
  {
    const absl::MutexLock lock(&mutex_);
    for (Waiting& waiting : std::exchange(waiting_, {})) {
      const bool same =
          !waiting.recording.owner_before(recording) && !recording.owner_before(waiting.recording);
      if (recording != nullptr && same) spans.push_back(std::move(waiting.span));
    }
    any_waiting_ = false;
  }
  if (!spans.empty()) profiler_->Add(std::move(spans));
}

}  // namespace shardline
