// Brings gradients to their owners with the least traffic between hosts.
//
// If each rank sent its rows straight to their owners, a host of L ranks would send L times what a
// ring does. So the ranks of a host sum among themselves first. Each is the *relay* of one range of
// the bucket:
//
// 1. The host's ranks send each range to its relay.
// 2. The relay sums in fp32, and rounds the result to 16 bits or to codes. That is the only
//    rounding, however many ranks there are. It first divides by at least their number, so that
//    fp16 cannot overflow.
// 3. The relays send their ranges on to the owners, each of which gets one row from each host.

#ifndef SHARDLINE_ZERO_GRADIENTS_HOST_RELAY_H_
#define SHARDLINE_ZERO_GRADIENTS_HOST_RELAY_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/kernels/dtype.h"
#include "zero/gradients/reduce_strategy.h"
#include "zero/gradients/round_coder.h"
#include "zero/state/context.h"

namespace shardline {

// Whether the group has several hosts, and several ranks on one of them.
bool HasHostRelay(const Subgroup& group);

// The ranks of this rank's host. The group must know its hosts.
const std::vector<int>& OwnHost(const Subgroup& group);

// Gives the jobs that round the fp32 `sums` of a range of the bucket into `to`.
using RoundSums =
    absl::FunctionRef<std::vector<ConvertJob>(BucketRange range, Elements sums, Elements to)>;

// Collective, on the reduce stream. `packed` has `share` elements for each rank, and must have
// space for as many in fp32. `room` must have space for as many of its own type and a block more
// for each rank, and for twice as many in `between`, the type in which they leave the host. Both
// are overwritten, and the result lies in `room`.
ReduceStrategy::Rows RelayThroughHosts(const Context& context, const Subgroup& group,
                                       Elements packed, char* room, int64_t share,
                                       const std::string& label, DType between,
                                       RoundSums round_sums);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_GRADIENTS_HOST_RELAY_H_
