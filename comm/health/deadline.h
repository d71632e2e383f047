#ifndef SHARDLINE_COMM_HEALTH_DEADLINE_H_
#define SHARDLINE_COMM_HEALTH_DEADLINE_H_

#include <algorithm>
#include <chrono>
#include <utility>

#include "comm/health/journal.h"
#include "core/base/wait_hook.h"

namespace shardline {

// The deadline of a wait that is made of naps. It adds up the naps, and counts none as longer
// than a second, so that a job that was suspended does not time out on waking.
class Deadline {
 public:
  Deadline(Journal& journal, double timeout_s) : journal_(journal), left_s_(timeout_s) {}

  // Call it after each nap. It also calls the thread's WaitHook.
  bool HasPassed() {
    journal_.NoteWaiting();
    WaitHook::Call();
    const Clock::time_point now = Clock::now();
    left_s_ -=
        std::min(std::chrono::duration<double>(now - std::exchange(last_, now)).count(), 1.0);
    return left_s_ <= 0;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Journal& journal_;
  double left_s_;
  Clock::time_point last_ = Clock::now();
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_HEALTH_DEADLINE_H_
