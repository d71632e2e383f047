#include "zero/parking.h"

#include "core/base/status_macros.h"

namespace shardline {

absl::Status Parking::AwaitIdle() {
  SHARDLINE_RETURN_IF_ERROR(parts_.CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(weights_.CheckReleased(parts_.layout.ids()));
  if (parts_.scheduler->in_pass() || !parts_.scheduler->settled()) {
    return absl::FailedPreconditionError("the gradients must be reduced before any state moves");
  }
  SHARDLINE_RETURN_IF_ERROR(parts_.EndGathers());
  planning_.MarkAtypicalStep();
  return parts_.AwaitIdle();
}

absl::Status Parking::Park(Part part, bool pinned) {
  SHARDLINE_RETURN_IF_ERROR(AwaitIdle());
  if (parts_.device->is_host()) return absl::OkStatus();
  using Array = OptimizerState::Array;
  OptimizerState& state = parts_.optimizer->state();
  RoundScheduler& scheduler = *parts_.scheduler;
  switch (part) {
    case Part::kWeightShards:
      SHARDLINE_RETURN_IF_ERROR(planning_.DropGathered());  // So the next step keeps them again.
      SHARDLINE_RETURN_IF_ERROR(parts_.weights->sharded().Park(pinned));
      parts_.lacks_gather_memory = true;
      break;
    case Part::kMasters:
      return state.Park(Array::kMaster, pinned);
    case Part::kMoments:
      SHARDLINE_RETURN_IF_ERROR(state.Park(Array::kFirstMoment, pinned));
      return state.Park(Array::kSecondMoment, pinned);
    case Part::kGradients:
      scheduler.FreeLocalSums();
      return scheduler.shards().Park(pinned, scheduler.present());
    case Part::kBuckets:
      scheduler.shards().FreeBuckets();
      break;
  }
  return absl::OkStatus();
}

absl::Status Parking::FreeWholeWeights() {
  SHARDLINE_RETURN_IF_ERROR(AwaitIdle());
  parts_.weights->whole().Free();
  return absl::OkStatus();
}

}  // namespace shardline
