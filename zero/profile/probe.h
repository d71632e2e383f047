#ifndef SHARDLINE_ZERO_PROFILE_PROBE_H_
#define SHARDLINE_ZERO_PROFILE_PROBE_H_

#include "absl/status/statusor.h"
#include "zero/layout/plan.pb.h"
#include "zero/state/context.h"
#include "zero/tiers/location.h"

namespace shardline {

// Figures of the usual size, for a machine that has not been measured.
Machine AssumedMachine(bool on_host);

// Collective, for more than one rank. Times an all-gather among `ranks`, a subgroup of `group`, on
// `stream`, which must be idle and the one that they run on. All ranks get the slowest rank's
// figures.
absl::StatusOr<Link> MeasureLink(const Layout& layout, Device& device, Group& group,
                                 Communicator& ranks, Stream& stream);

// Shards outside the device whose reading can be timed. Either may be empty.
struct TierSamples {
  Location weights;
  Location state;
};

// Collective, and needs idle streams. All ranks get the slowest rank's figures. The rates of the
// other tiers come from reading `samples`, which are of the weights or else of the state. The
// buffer that it takes is no larger than a gradient.
absl::StatusOr<Machine> MeasureMachine(const Context& context, const TierSamples& samples);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PROFILE_PROBE_H_
