#include "aio/backlog.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace shardline {

bool Backlog::Add(Request request) {
  const absl::MutexLock lock(&mutex_);
  waiting_.push_back({std::move(request)});
  return waiting_.size() == 1;
}

bool Backlog::HasPiece() const {
  if (waiting_.empty()) return false;
  const Entry& next = waiting_.front();
  return next.taken_bytes > 0 || std::ranges::none_of(taken_, [&](const Entry& earlier) {
           return next.request.Follows(earlier.request);
         });
}

std::optional<Backlog::Piece> Backlog::Take(bool can_bounce) {
  const absl::MutexLock lock(&mutex_);
  if (!HasPiece()) return std::nullopt;
  Piece piece = {waiting_.begin()};
  Entry& entry = *piece.entry;
  if (entry.status.ok() && !entry.request.future->finished()) {
    const Request::Range range =
        entry.request.RangeAt(entry.taken_bytes, block_bytes_, bounce_bytes_);
    if (range.bounced && !can_bounce) return std::nullopt;
    entry.taken_bytes += range.bytes;
    piece.range = range;
  } else {
    entry.taken_bytes = entry.request.memory.size();
  }
  ++entry.running;
  if (entry.taken_bytes == entry.request.memory.size()) {
    taken_.splice(taken_.end(), waiting_, piece.entry);
  }
  return piece;
}

void Backlog::Finish(const Piece& piece, const absl::Status& status) {
  Entries ended;
  {
    const absl::MutexLock lock(&mutex_);
    Entry& entry = *piece.entry;
    entry.status.Update(status);
    if (--entry.running > 0 || entry.taken_bytes < entry.request.memory.size()) return;
    ended.splice(ended.end(), taken_, piece.entry);
  }
  const std::shared_ptr<Future> future = ended.front().request.future;
  const absl::Status result = ended.front().status;
  ended.clear();
  future->Finish(result);
}

bool Backlog::ShouldWake() const { return HasPiece() || (closed_ && waiting_.empty()); }

bool Backlog::AwaitWork() {
  const absl::MutexLock lock(&mutex_, absl::Condition(this, &Backlog::ShouldWake));
  return !waiting_.empty();
}

void Backlog::Close() {
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
}

void Backlog::Cancel(const absl::Status& cause) {
  const absl::MutexLock lock(&mutex_);
  for (const Entry& entry : taken_) entry.request.future->Finish(cause);
  for (const Entry& entry : waiting_) entry.request.future->Finish(cause);
}

bool Backlog::IsAwaited() const {
  const auto awaited = [](const Entry& entry) { return !entry.request.future->Reached(); };
  const absl::MutexLock lock(&mutex_);
  return std::ranges::any_of(taken_, awaited) || std::ranges::any_of(waiting_, awaited);
}

}  // namespace shardline
