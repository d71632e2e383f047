#ifndef SHARDLINE_ZERO_CHECKPOINTS_H_
#define SHARDLINE_ZERO_CHECKPOINTS_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "zero/checkpoint/checkpoint_reader.h"
#include "zero/engine_parts.h"
#include "zero/planning.h"
#include "zero/restoring.h"
#include "zero/save_job.h"
#include "zero/weight_access.h"

namespace shardline {

// The facet of an Engine that saves and restores weights, optimizer state and the loss scale, but
// no gradients. Save and Restore come outside a backward pass, with no weight held and no write
// open. They commit the caller's writes first. Its collectives span all parts of the mesh.
class Checkpoints {
 public:
  Checkpoints(EngineParts& parts, WeightAccess& weights, Planning& planning)
      : parts_(parts), weights_(weights), planning_(planning) {}

  // Collective. Writes a checkpoint, whole or not at all, and returns whether that goes on in the
  // background. If so, every call that would change what is being saved waits for it. A failure to
  // save leaves the engine usable.
  absl::StatusOr<bool> Save(SaveRequest request);

  // Waits for a save in the background, and returns its error once, which is the same on all ranks.
  // Engine::Step, Save, Find and Restore call it too.
  absl::Status FinishSave();

  // Collective. As FindCheckpoint, with no more staging memory than the budget has left. Unless the
  // ranks share a directory, the reader must go before the next Save or Find, and before the
  // engine.
  absl::StatusOr<std::unique_ptr<CheckpointReader>> Find(const CheckpointTarget& target,
                                                         CheckpointStorage storage);

  // Collective. Verifies every byte of the checkpoint, takes its values, and forgets the gradients.
  // A checkpoint that is damaged or does not fit changes nothing.
  absl::Status Restore(CheckpointReader& reader, const RestoreRequest& request);

  // The ranks of all parts, for the caller's own share of a save, a load or an export.
  Channel& ranks() const { return parts_.group.all(); }

 private:
  // Collective. `own` is the same on the data ranks of a part.
  absl::Status AgreeAmongParts(const absl::Status& own, Lockstep& ranks) const;
  // Collective. Leaves every shard up to date, with no stream at work on it.
  absl::Status SyncShards(const char* verb);
  // How much of `wanted` the budget leaves for staging.
  int64_t StagingBytes(int64_t wanted) const;

  EngineParts& parts_;
  WeightAccess& weights_;
  Planning& planning_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINTS_H_
