#ifndef SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_
#define SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "core/device/buffer.h"
#include "zero/layout/param_id.h"
#include "zero/state/buffer_table.h"
#include "zero/state/context.h"

namespace shardline {

// Gathers several weights from their shards in one launch.
//
// Large weights go straight to their places. On the host each array of a launch costs a round trip,
// so small ones are packed into one. NCCL groups them itself.
class GatherLauncher {
 public:
  // `shards` must outlive it.
  GatherLauncher(const Context& context, const BufferTable& shards)
      : context_(context), shards_(shards), updated_(context.layout.size()) {}
  // Collective. Allocates the staging buffers. It must come first.
  absl::Status Allocate();

  // Makes the weight's next gather wait for `updated`.
  void SetUpdateEvent(ParamId id, EventPtr updated) { updated_[id] = std::move(updated); }

  // Collective. Gathers the weights into `to`, one after the other with their padding. It follows
  // the compute stream's work so far, and returns the event after which `to` may be read.
  EventPtr Launch(std::span<const ParamId> ids, const Buffer& to);

 private:
  using Arrays = std::vector<Collective::Array>;

  Arrays Fetch(std::span<const ParamId> ids, char* to);
  void Run(std::span<const ParamId> ids, const Arrays& arrays) const;

  const Context& context_;
  const BufferTable& shards_;
  PerParam<EventPtr> updated_;  // Null unless the shard has yet to be awaited.
  Buffer packed_;
  Buffer symmetric_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_
