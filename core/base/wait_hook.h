#ifndef SHARDLINE_CORE_BASE_WAIT_HOOK_H_
#define SHARDLINE_CORE_BASE_WAIT_HOOK_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"

namespace shardline {

// While it lives, its thread calls `hook` between the naps of any wait for a stream or for
// another rank. The hook can end the wait by failing what is waited for, as for Ctrl-C.
class WaitHook {
 public:
  static constexpr absl::Duration kNap = absl::Milliseconds(50);
  // Longer than the work that a host can have queued on its GPU should take.
  static constexpr absl::Duration kStallTime = absl::Seconds(10);

  // Ends a wait with an error.
  using End = absl::FunctionRef<void(const absl::Status&)>;

  // `hook` must outlive this object.
  explicit WaitHook(absl::FunctionRef<void()> hook);
  WaitHook(const WaitHook&) = delete;
  WaitHook& operator=(const WaitHook&) = delete;
  ~WaitHook();

  // Calls this thread's innermost hook, if it has one.
  static void Call();

  // Polls `done` for work on a GPU, and calls the hook between naps. Returns false after `timeout`.
  // Once the wait has lasted kStallTime, the hook gets `end` from Stalled, which is otherwise null.
  static bool AwaitGpu(absl::FunctionRef<bool()> done, absl::Duration timeout, End end);
  static const End* Stalled();

 private:
  const absl::FunctionRef<void()> hook_;
  const WaitHook* const outer_;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_WAIT_HOOK_H_
