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
//
// A weight whose gather_dtype is coded travels as codes, unless the gather is exact. Each owner
// encodes its shard into a staging buffer, and all ranks decode all of what arrives there.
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
  EventPtr Launch(std::span<const ParamId> ids, const Buffer& to, bool exact);

  // Takes a weight's new values into its secondary shard, and gives each of `copies` what a gather
  // that is not exact would. It runs on the compute stream, which must be past all gathers.
  void Overwrite(ParamId id, const Buffer& whole, std::span<const Buffer> copies);

  SecondaryShards& secondary() { return secondary_; }

 private:
  using Arrays = std::vector<Collective::Array>;

  // What is gathered among the same ranks.
  struct Batch {
    std::vector<ParamId> ids;
    Arrays arrays;
  };

  struct Work {
    std::vector<Batch> batches;  // One for each domain, and then one from the secondary shards.
    std::vector<ConvertJob> encode;
    std::vector<ConvertJob> decode;
  };

  bool SendsCodes(ParamId id, bool exact) const {
    return !exact && IsCoded(context_.layout[id].gather_dtype);
  }
  // Loads offloaded shards. Weights that travel as they are will arrive in `landing`.
  Work Prepare(std::span<const ParamId> ids, char* landing, char* to, bool exact);
  void Run(const Batch& batch, Communicator& ranks, const char* what) const;

  const Context& context_;
  const BufferTable& shards_;
  SecondaryShards secondary_;
  PerParam<EventPtr> updated_;  // Null unless the shard has yet to be awaited.
  Buffer packed_;
  Buffer symmetric_;
  Buffer codes_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_GATHER_LAUNCHER_H_
