#include "core/base/wait_hook.h"

#include <utility>

namespace shardline {
namespace {

thread_local const WaitHook* innermost = nullptr;

}  // namespace

WaitHook::WaitHook(absl::FunctionRef<void()> hook)
    : hook_(hook), outer_(std::exchange(innermost, this)) {}

WaitHook::~WaitHook() { innermost = outer_; }

void WaitHook::Call() {
  if (innermost != nullptr) innermost->hook_();
}

}  // namespace shardline
