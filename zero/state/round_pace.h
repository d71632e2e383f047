#ifndef SHARDLINE_ZERO_STATE_ROUND_PACE_H_
#define SHARDLINE_ZERO_STATE_ROUND_PACE_H_

#include <cstdint>

#include "absl/status/status.h"

namespace shardline {

// The rounds of a backward pass, as the gathers see them.
//
// A rank that waits in a round for a rank that waits in a gather would wait for ever, and two NCCL
// communicators can hold each other up even without that. So a rank must run rounds only after a
// gather, and the ranks agree there on how many.
class RoundPace {
 public:
  // Counts of rounds from the start of the pass.
  struct Demand {
    int64_t needed = 0;  // For this rank's pool to have room again.
    int64_t ready = 0;   // For which it has all gradients, and that it has no reason to hold back.
  };

  virtual ~RoundPace() = default;

  // `done` says that no more gradients will come in this pass.
  virtual Demand demand(bool done) const = 0;
  // Collective. Runs those of the first `count` rounds that have not gone.
  virtual absl::Status RunUpTo(int64_t count) = 0;
  // The same on all ranks, and for passes that have the same rounds.
  virtual int64_t schedule_number() const = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_STATE_ROUND_PACE_H_
