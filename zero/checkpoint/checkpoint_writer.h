#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_WRITER_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_WRITER_H_

#include <memory>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "comm/health/lockstep.h"
#include "core/device/device.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/checkpoint_store.h"
#include "zero/checkpoint/piece_map.h"
#include "zero/checkpoint/piece_reports.h"
#include "zero/checkpoint/piece_writer.h"

namespace shardline {

// Puts one checkpoint in place, whole or not at all. Rank 0 gathers what the ranks will write, and
// sends them the manifest that it makes of that. The target's store does the rest.
class CheckpointWriter {
 public:
  // Collective. The ranks' `pieces` must have every element of their arrays once.
  // Rank 0's `loss_scale` counts.
  static absl::StatusOr<std::unique_ptr<CheckpointWriter>> Begin(
      const CheckpointTarget& target, std::span<const OwnPiece> pieces,
      const std::optional<Manifest::LossScale>& loss_scale, const CheckpointStorage& storage,
      Device* device, Lockstep& ranks);

  // Sets Manifest.steps, before Finish.
  void set_steps(uint32_t steps) { manifest_.set_steps(steps); }

  // Collective, and may come on another thread and channel. After an error there is the old
  // checkpoint or the new.
  absl::Status Finish(FillPiece fill, Lockstep& ranks) {
    return store_->Finish(manifest_, map_, fill, ranks);
  }

 private:
  CheckpointWriter() = default;

  Manifest manifest_;  // It gets its files last, and only on rank 0.
  PieceMap map_;
  std::unique_ptr<CheckpointStore> store_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_WRITER_H_
