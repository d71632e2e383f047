#ifndef SHARDLINE_ZERO_PARKING_H_
#define SHARDLINE_ZERO_PARKING_H_

#include <cstdint>

#include "absl/status/status.h"
#include "zero/engine_parts.h"
#include "zero/planning.h"
#include "zero/weight_access.h"

namespace shardline {

// The facet of an Engine that gives the device's memory to something else for a while, such as an
// inference server. What is parked rests in the host's memory, within the host's budget.
//
// Parked values can be read, written, saved and restored where they are, and passes gather parked
// shards from there. What has to be on the device comes back by itself: gradients and buckets for a
// backward pass, and everything for a step. A failure for lack of memory loses nothing.
class Parking {
 public:
  enum class Part : uint8_t { kWeightShards, kMasters, kMoments, kGradients, kBuckets };

  Parking(EngineParts& parts, WeightAccess& weights, Planning& planning)
      : parts_(parts), weights_(weights), planning_(planning) {}

  // Collective, with no weight held, and with the gradients settled. Frees what `part` has of the
  // device's memory, and waits for the copies. On a CPU it does nothing.
  absl::Status Park(Part part, bool pinned);
  // Collective. Brings back all that is parked.
  absl::Status Unpark() { return parts_.Unpark(); }

  // The caller computes on whole weights in place, so it has to keep their values itself. Their
  // memory is free once it has dropped its Buffers too, and calls that need them fail until
  // AllocateWholeWeights. That gives them new memory, which the caller must fill.
  absl::Status FreeWholeWeights();
  absl::Status AllocateWholeWeights() { return parts_.weights->whole().Allocate(); }

 private:
  absl::Status AwaitIdle();

  EngineParts& parts_;
  WeightAccess& weights_;
  Planning& planning_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PARKING_H_
