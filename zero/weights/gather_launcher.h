#ifndef SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_
#define SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "core/device/buffer.h"
#include "zero/layout/param_id.h"
#include "zero/state/buffer_table.h"
#include "zero/state/context.h"
#include "zero/weights/secondary_shards.h"

namespace shardline {

// Gathers several weights from their shards in one launch.
//
// Large weights go straight to their places. On the host each array of a launch costs a round trip,
// so small ones are packed into one. NCCL groups them itself. Weights that need different ranks, as
// those of different domains do, get a launch for each set of ranks.
class GatherLauncher {
 public:
  // `shards` must outlive it.
  GatherLauncher(const Context& context, const BufferTable& shards)
      : context_(context), shards_(shards), secondary_(context), updated_(context.layout.size()) {}
  // Collective. Allocates the staging buffers. It must come first.
  absl::Status Allocate();

  // Makes the weight's next gather wait for `updated`.
  void SetUpdateEvent(ParamId id, EventPtr updated) { updated_[id] = std::move(updated); }

  // Collective. Gathers the weights into `to`, one after the other with their padding. It follows
  // the compute stream's work so far, and returns the event after which `to` may be read.
  EventPtr Launch(std::span<const ParamId> ids, const Buffer& to);

  SecondaryShards& secondary() { return secondary_; }

 private:
  using Arrays = std::vector<Collective::Array>;

  // What is gathered among the same ranks.
  struct Batch {
    std::vector<ParamId> ids;
    Arrays arrays;
  };

  // Returns a batch for each domain, and then one from the secondary shards.
  std::vector<Batch> Fetch(std::span<const ParamId> ids, char* to);
  void Run(const Batch& batch, Communicator& ranks, const char* what) const;

  const Context& context_;
  const BufferTable& shards_;
  SecondaryShards secondary_;
  PerParam<EventPtr> updated_;  // Null unless the shard has yet to be awaited.
  Buffer packed_;
  Buffer symmetric_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_
