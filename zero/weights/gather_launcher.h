#ifndef SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_
#define SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "core/device/buffer.h"
#include "zero/layout/param_id.h"
#include "zero/state/context.h"

namespace shardline {

// Launches gathers on the gather stream, several at once where that saves time. NCCL groups them
// itself. Elsewhere, for a planner that prefetches, small ones are packed into one collective.
class GatherLauncher {
 public:
  struct Part {
    ParamId id;
    const char* shard;
    char* whole;
  };

  explicit GatherLauncher(const Context& context) : context_(context) {}
  // Allocates the buffer for packed gathers, if any will be packed. It must come first.
  absl::Status Allocate();

  // How many from the start of `ids` should share a launch. At least 1.
  size_t CountTogether(std::span<const ParamId> ids) const;
  // Collective. Queues the gather of each `shard` into its `whole`, for as many parts as
  // CountTogether allows. The caller orders the gather stream with the others.
  void Launch(std::span<const Part> parts) const;

 private:
  void LaunchPacked(std::span<const Part> parts) const;

  const Context& context_;
  Buffer packed_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_
