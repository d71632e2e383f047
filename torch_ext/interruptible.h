#ifndef SHARDLINE_TORCH_EXT_INTERRUPTIBLE_H_
#define SHARDLINE_TORCH_EXT_INTERRUPTIBLE_H_

#include <exception>
#include <optional>

#include "absl/time/time.h"
#include "comm/shm/connection.h"
#include "core/base/wait_hook.h"

namespace shardline {

// Lets Ctrl-C end a wait for other ranks. Half a collective cannot be taken back, so that fails the
// connection. A wait that ends within a second is left to finish, which keeps the group usable for
// a program that catches the interrupt and saves its work. A wait for a GPU is ordinary work for
// longer, and is ended only once it has stalled.
class Interruptible {
 public:
  // With `may_compute`, the call may also wait for this rank's own work, which is left to finish.
  explicit Interruptible(Connection& connection, bool may_compute = false)
      : connection_(connection), may_compute_(may_compute) {}

  // Returns call(), or throws what Python's handler of SIGINT raised. The GIL must be released.
  template <typename Call>
  auto Run(const Call& call) {
    const auto look = [this] { Look(); };
    const WaitHook hook(look);
    auto result = call();
    if (raised_) std::rethrow_exception(raised_);
    return result;
  }

 private:
  void Look();
  bool WaitsForOthers() const;

  Connection& connection_;
  const bool may_compute_;
  std::optional<absl::Time> first_look_;
  std::exception_ptr raised_;
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_INTERRUPTIBLE_H_
