#ifndef SHARDLINE_CORE_BASE_POLL_H_
#define SHARDLINE_CORE_BASE_POLL_H_

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace shardline {

// Waits for something that sends no signal: it spins briefly, then naps between the calls of
// `done`. Returns false if `timeout` passes first.
bool Poll(absl::FunctionRef<bool()> done, absl::Duration timeout);

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_POLL_H_
