#include "core/base/wait_hook.h"

#include <utility>

namespace shardline {
namespace {

thread_local const WaitHook* innermost = nullptr;
thread_local const WaitHook::End* stalled_wait = nullptr;

}  // namespace

WaitHook::WaitHook(absl::FunctionRef<void()> hook)
    : hook_(hook), outer_(std::exchange(innermost, this)) {}

WaitHook::~WaitHook() { innermost = outer_; }

void WaitHook::Call(const End* stalled) {
  if (innermost == nullptr) return;
  const End* outer = std::exchange(stalled_wait, stalled);
  innermost->hook_();
  stalled_wait = outer;
}

const WaitHook::End* WaitHook::Stalled() { return stalled_wait; }

}  // namespace shardline
