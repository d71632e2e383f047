#ifndef SHARDLINE_ZERO_RESTORING_H_
#define SHARDLINE_ZERO_RESTORING_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "zero/checkpoint/checkpoint_reader.h"
#include "zero/optimizer/optimizer.h"
#include "zero/state/context.h"
#include "zero/weights/weights.h"

namespace shardline {

// The same on the data ranks of a part, but for the regions of experts.
struct RestoreRequest {
  struct Param {
    ParamId id;
    std::string name;  // In the checkpoint.
    // Whether its master, moments and step count are restored too. If not, its master becomes its
    // weight and the rest stays.
    bool with_state = true;
    // If not, the weight stays as it is, for the caller to write.
    bool with_weight = true;
    ArrayRegion region;  // What the engine has of the stored arrays. Empty for all.
  };

  std::vector<Param> params;
  // It is restored only if it was dynamic and is.
  bool with_loss_scale = true;
};

// Collective, with idle streams. Gives the parameters their values from `reader`, which has been
// verified, converted to their dtypes. An error changes nothing, unless a file fails on its second
// reading: that fails the group.
absl::Status Restore(const Context& context, Weights& weights, Optimizer& optimizer,
                     CheckpointReader& reader, const RestoreRequest& request,
                     int64_t staging_bytes);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_RESTORING_H_
