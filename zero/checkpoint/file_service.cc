#include "zero/checkpoint/file_service.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "aio/pinned_memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {

FileService::FileService(Channel& channel, std::map<int, std::shared_ptr<StoredFile>> own,
                         int64_t room, absl::Duration timeout)
    : ranks_(&channel, "the reading of other ranks' shards"),
      own_(std::move(own)),
      room_(room),
      timeout_(timeout),
      thread_([this] {
        const absl::Status end = Serve();
        const absl::MutexLock lock(&mutex_);
        end_ = end;
        for (const Pending& pending : std::exchange(queue_, {})) pending.done->Finish(end);
      }) {}

FileService::~FileService() {
  {
    const absl::MutexLock lock(&mutex_);
    leaves_ = true;
  }
  thread_.join();
}

EventPtr FileService::Read(int holder, int file, int64_t offset, Buffer to) {
  const absl::MutexLock lock(&mutex_);
  if (!end_.ok() || to.size() == 0) return Future::Finished(end_);
  progress_->Touch();
  const auto done = std::make_shared<Future>(
      absl::StrCat("read a checkpoint's file from rank ", ranks_.job_rank(holder)), timeout_,
      progress_);
  queue_.push_back({{holder, file, offset, to.size()}, std::move(to), done});
  return done;
}

FileService::Pending FileService::Next(absl::Duration patience) {
  const absl::MutexLock lock(&mutex_);
  const auto has_news = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return leaves_ || !queue_.empty();
  };
  mutex_.AwaitWithTimeout(absl::Condition(&has_news), patience);
  if (leaves_) return {{.bytes = -1}};
  return queue_.empty() ? Pending() : queue_.front();
}

absl::Status FileService::Serve() {
  // A rank that has just read will soon read again, so the others wait for it in the exchange.
  constexpr absl::Duration kNap = absl::Milliseconds(4);
  for (absl::Duration patience = kNap;;) {
    Pending own = Next(patience);
    own.request.room = room_;
    SHARDLINE_ASSIGN_OR_RETURN(std::vector<Request> requests,
                               ranks_.Exchange<Request>({&own.request, 1}));
    std::vector<int64_t> askers(ranks_.size());
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (requests[rank].bytes < 0) {
        return absl::AbortedError(
            absl::StrCat("rank ", ranks_.job_rank(rank), " has left the loading of a checkpoint"));
      }
      askers[requests[rank].holder] += requests[rank].bytes > 0 ? 1 : 0;
    }
    const bool is_idle = std::ranges::max(askers) == 0;
    patience = is_idle || own.request.bytes > 0 ? kNap : absl::ZeroDuration();
    if (is_idle) continue;

    for (Request& request : requests) {
      if (request.bytes == 0) continue;
      const int64_t pages = requests[request.holder].room / askers[request.holder] / kPageBytes;
      request.bytes = std::min(request.bytes, std::max<int64_t>(pages, 1) * kPageBytes);
    }
    const int64_t bytes = requests[ranks_.rank()].bytes;
    SHARDLINE_RETURN_IF_ERROR(Answer(requests, own.to.Slice(0, bytes)));
    if (bytes > 0) Advance(bytes);
  }
}

absl::Status FileService::Answer(const std::vector<Request>& requests, const Buffer& to) {
  std::vector<Piece> sends(ranks_.size());
  std::vector<Piece> receives(ranks_.size());
  receives[requests[ranks_.rank()].holder] = Piece(to.data(), to.size());
  const auto read = [&]() -> absl::Status {
    std::vector<EventPtr> reads;
    int64_t used = 0;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      const Request& request = requests[rank];
      if (request.holder != ranks_.rank() || request.bytes == 0) continue;
      if (!answers_) {
        const int64_t bytes = std::max(room_, ranks_.size() * kPageBytes);
        SHARDLINE_ASSIGN_OR_RETURN(answers_, AllocateLocked(bytes, "a checkpoint's staging"));
      }
      const Buffer answer = answers_.Slice(used, request.bytes);
      used += RoundUp(request.bytes, kPageBytes);
      sends[rank] = Piece(answer.data(), answer.size());
      reads.push_back(own_.at(request.file)->Read(request.offset, answer));
    }
    absl::Status status;
    for (const EventPtr& event : reads) status.Update(event->Synchronize());
    return status;
  };
  SHARDLINE_RETURN_IF_ERROR(ranks_.Agree(read()));
  return ranks_.AllToAll(std::move(sends), std::move(receives));
}

void FileService::Advance(int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  auto& [request, to, done] = queue_.front();
  request.offset += bytes;
  request.bytes -= bytes;
  to = to.Slice(bytes, request.bytes);
  done->Progress();
  if (request.bytes > 0) return;
  done->Finish(absl::OkStatus());
  queue_.pop_front();
}

}  // namespace shardline
