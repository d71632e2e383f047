#ifndef SHARDLINE_AIO_BACKLOG_H_
#define SHARDLINE_AIO_BACKLOG_H_

#include <cstdint>
#include <list>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "aio/request.h"

namespace shardline {

// The unfinished requests of an Io, which it hands to the workers in pieces, oldest first. A
// request starts only after those that it follows have ended. Thread-safe.
class Backlog {
 private:
  struct Entry {
    Request request;
    int64_t taken_bytes = 0;
    int running = 0;
    absl::Status status;
  };
  using Entries = std::list<Entry>;

 public:
  // A part of a request, for one worker. It is valid until it is given to Finish.
  struct Piece {
    const Request& request() const { return entry->request; }

    Entries::iterator entry;
    // Missing for the rest of a request that has failed. Such a piece needs only Finish.
    std::optional<Request::Range> range;
  };

  // A piece has at most `block_bytes`, or `bounce_bytes` if its memory needs a bounce slot.
  Backlog(int64_t block_bytes, int64_t bounce_bytes)
      : block_bytes_(block_bytes), bounce_bytes_(bounce_bytes) {}

  // Queues the request, and returns whether it is the next to start.
  bool Add(Request request);

  // The next piece, unless none may start, or it needs a bounce slot and `can_bounce` is false.
  // Does not block.
  std::optional<Piece> Take(bool can_bounce);
  // After its last piece, a request lets go of its file and memory, and then its future finishes.
  void Finish(const Piece& piece, const absl::Status& status);

  // Sleeps until there is a piece to take. Returns false when there will be none again.
  bool AwaitWork();
  // Says that no request will be added. Those that it has still run.
  void Close();

  // Finishes all futures with `cause`, at once.
  void Cancel(const absl::Status& cause);
  // Whether any future is still to be reached.
  bool IsAwaited() const;

 private:
  bool HasPiece() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool ShouldWake() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const int64_t block_bytes_;
  const int64_t bounce_bytes_;
  mutable absl::Mutex mutex_;
  Entries waiting_ ABSL_GUARDED_BY(mutex_);  // With pieces to take. Only the first may have begun.
  Entries taken_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_BACKLOG_H_
