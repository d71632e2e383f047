#include "comm/shm/shm_counter.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "absl/time/time.h"
#include "core/base/wait_hook.h"

namespace shardline {

void ShmCounter::Wake() {
  if (sleepers_ > 0) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr);
}

bool ShmCounter::Spin(uint32_t target, std::chrono::nanoseconds time) const {
  using Clock = std::chrono::steady_clock;
  if (Reached(target)) return true;
  for (const auto end = Clock::now() + time; Clock::now() < end;) {
    if (Reached(target)) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();  // The other rank may be on the same core's other thread.
#endif
  }
  return false;
}

bool ShmCounter::Nap(uint32_t target) {
  const timespec nap = absl::ToTimespec(WaitHook::kNap);
  ++sleepers_;
  const uint32_t seen = value_;
  if (!Reached(target)) syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &nap);
  --sleepers_;
  return Reached(target);
}

}  // namespace shardline
