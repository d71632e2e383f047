#include "core/base/poll.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/time/clock.h"

namespace shardline {

bool Poll(absl::FunctionRef<bool()> done, absl::Duration timeout) {
  const auto start = std::chrono::steady_clock::now();
  while (!done()) {
    const absl::Duration waited = absl::FromChrono(std::chrono::steady_clock::now() - start);
    if (waited >= timeout) return false;
    if (waited < absl::Microseconds(200)) {
      std::this_thread::yield();
    } else {  // Oversleeps by a thousandth of the wait, and the kernel's timer slack.
      absl::SleepFor(std::min(waited / 1000, absl::Milliseconds(5)));
    }
  }
  return true;
}

}  // namespace shardline
