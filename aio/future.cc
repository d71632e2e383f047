#include "aio/future.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/wait_hook.h"

namespace shardline {

Future::Future(std::string action, absl::Duration timeout,
               std::shared_ptr<ProgressClock> queue_progress)
    : action_(std::move(action)), timeout_(timeout), queue_progress_(std::move(queue_progress)) {}

EventPtr Future::Finished(const absl::Status& status) {
  auto future = std::make_shared<Future>("", absl::ZeroDuration(), nullptr);
  future->Finish(status);
  return future;
}

void Future::Progress() {
  own_.Touch();
  queue_progress_->Touch();
  started_ = true;
}

void Future::Finish(const absl::Status& status) const {
  const absl::MutexLock lock(&mutex_);
  if (!std::exchange(finished_, true)) status_ = status;
}

bool Future::finished() const {
  const absl::MutexLock lock(&mutex_);
  return finished_;
}

bool Future::Reached() const {
  if (finished()) return true;
  const absl::Duration idle =
      started_ ? own_.IdleTime() : std::min(own_.IdleTime(), queue_progress_->IdleTime());
  if (idle < timeout_) return false;
  Finish(absl::DeadlineExceededError(
      absl::StrCat("cannot ", action_, ": no progress for ", absl::FormatDuration(timeout_))));
  return true;
}

bool Future::Await(absl::Duration duration) const {
  mutex_.LockWhenWithTimeout(absl::Condition(&finished_), duration);
  mutex_.Unlock();
  return Reached();
}

absl::Status Future::Synchronize() const {
  while (!Await(WaitHook::kNap)) WaitHook::Call();
  const absl::MutexLock lock(&mutex_);
  return status_;
}

}  // namespace shardline
