#ifndef SHARDLINE_ZERO_CHECKPOINT_FILE_SERVICE_H_
#define SHARDLINE_ZERO_CHECKPOINT_FILE_SERVICE_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "aio/future.h"
#include "comm/health/lockstep.h"
#include "zero/checkpoint/stored_file.h"

namespace shardline {

// Lets each rank read files that only other ranks have, whenever it likes. Every rank of a channel
// has one, with a thread that is the channel's only user meanwhile. The threads go in rounds:
//
//   1. The ranks exchange what each wants next, if anything, and from whom.
//   2. The holders read that, and all agree on whether they could.
//   3. One all-to-all delivers it.
//
// The service ends on all ranks with the first that leaves or fails. Reads fail from then on.
class FileService {
 public:
  // `own` has the files that this rank holds, by their numbers. Its answers in one round take about
  // `room` bytes at most. A read fails after `timeout` without progress.
  FileService(Channel& channel, std::map<int, std::shared_ptr<StoredFile>> own, int64_t room,
              absl::Duration timeout);
  // Leaves, and waits for the round to end.
  ~FileService();

  // As StoredFile::Read, for a file that the rank `holder` has.
  EventPtr Read(int holder, int file, int64_t offset, Buffer to);

 private:
  struct Request {
    int32_t holder = 0;
    int32_t file = 0;
    int64_t offset = 0;
    int64_t bytes = 0;  // 0 for no request, and negative for a rank that leaves.
    int64_t room = 0;   // The rank's own.
  };

  struct Pending {
    Request request;
    Buffer to;  // The rest that has not come.
    std::shared_ptr<Future> done;
  };

  absl::Status Serve();
  // Waits a while for something to ask for, which stays first in the queue.
  Pending Next(absl::Duration patience) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Answer(const std::vector<Request>& requests, const Buffer& to);
  void Advance(int64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);

  Lockstep ranks_;
  const std::map<int, std::shared_ptr<StoredFile>> own_;
  const int64_t room_;
  const absl::Duration timeout_;
  const std::shared_ptr<ProgressClock> progress_ = std::make_shared<ProgressClock>();
  Buffer answers_;
  absl::Mutex mutex_;
  std::deque<Pending> queue_ ABSL_GUARDED_BY(mutex_);
  bool leaves_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status end_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_FILE_SERVICE_H_
