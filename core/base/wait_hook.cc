#include "core/base/wait_hook.h"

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

// It counts its naps, so that a job that was suspended does not time out on waking.
bool WaitHook::AwaitGpu(absl::FunctionRef<bool()> done, absl::Duration timeout, End end) {
  for (absl::Duration waited = kNap; !Poll(done, kNap); waited += kNap) {
    if (waited >= timeout) return false;
    const End* outer = std::exchange(stalled_wait, waited >= kStallTime ? &end : nullptr);
    Call();
    stalled_wait = outer;
  }
  return true;
}

const WaitHook::End* WaitHook::Stalled() { return stalled_wait; }

}  // namespace shardline
