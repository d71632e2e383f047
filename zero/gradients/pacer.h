#ifndef SHARDLINE_ZERO_GRADIENTS_PACER_H_
#define SHARDLINE_ZERO_GRADIENTS_PACER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "comm/collective/channel.h"
#include "zero/layout/param_id.h"

namespace shardline {

// Places rounds among the gathers of a backward pass, alike on all ranks, for groups that need one
// launch order.
//
// Gradients may arrive differently on each rank, but gathers may not. So rounds go only after a
// gather, and the ranks agree there on how many. A later pass that makes the same gathers repeats
// the answers without asking.
class Pacer {
 public:
  // Counts of rounds from the start of the pass.
  struct RoundDemand {
    int64_t needed;  // For the pool to have room again.
    int64_t ready;   // With those after them that are complete.
  };

  explicit Pacer(Channel& control) : control_(control) {}

  // Starts the record of a pass, which repeats the learned one for as long as its gathers match.
  void BeginPass();
  // Collective. Returns how many rounds must have gone after the gather of `id`.
  absl::StatusOr<int64_t> AfterGather(ParamId id, const std::string& name,
                                      absl::FunctionRef<RoundDemand()> demand);

  // Makes the last pass the one to repeat.
  void Learn() { known_ = current_; }
  // Forgets all passes. Call it when the rounds change.
  void Reset();

 private:
  struct Decision {
    ParamId id;
    int64_t rounds;
  };

  Channel& control_;
  std::vector<Decision> known_;
  std::vector<Decision> current_;
  bool repeating_ = false;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_GRADIENTS_PACER_H_
