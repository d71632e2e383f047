#include "core/base/wait_hook.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/base/poll.h"

namespace shardline {
namespace {

thread_local const WaitHook* innermost = nullptr;
thread_local const WaitHook::End* stalled_wait = nullptr;

}  // namespace

WaitHook::WaitHook(absl::FunctionRef<void()> hook)
    : hook_(hook), outer_(std::exchange(innermost, this)) {}

WaitHook::~WaitHook() { innermost = outer_; }

void WaitHook::Call() {
  if (innermost != nullptr) innermost->hook_();
}

// One Poll serves the whole wait, so that it asks ever more seldom. No nap counts as longer than a
// second, so that a job that was suspended does not time out on waking.
bool WaitHook::AwaitGpu(absl::FunctionRef<bool()> done, absl::Duration timeout, End end) {
  auto last = std::chrono::steady_clock::now();
  absl::Duration waited;
  bool is_done = false;
  const auto has_ended = [&] {
    is_done = done();
    const auto now = std::chrono::steady_clock::now();
    if (is_done || absl::FromChrono(now - last) < kNap) return is_done;
    waited += std::min(absl::FromChrono(now - std::exchange(last, now)), absl::Seconds(1));
    if (waited >= timeout) return true;
    const End* outer = std::exchange(stalled_wait, waited >= kStallTime ? &end : nullptr);
    Call();
    stalled_wait = outer;
    return false;
  };
  Poll(has_ended, absl::InfiniteDuration());
  return is_done;
}

const WaitHook::End* WaitHook::Stalled() { return stalled_wait; }

}  // namespace shardline
