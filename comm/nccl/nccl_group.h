#ifndef SHARDLINE_COMM_NCCL_NCCL_GROUP_H_
#define SHARDLINE_COMM_NCCL_NCCL_GROUP_H_

#include "absl/status/statusor.h"
#include "comm/collective/group.h"
#include "comm/collective/options.pb.h"
#include "comm/nccl/nccl_api.h"
#include "core/cuda/cuda_device.h"

namespace shardline {

// Collective. A group whose gathers and reductions go through NCCL, on streams of `device`. The
// host channels carry control and the watchdog's heartbeat. When the group fails, so does the
// device.
//
// It reduces only fp32, by sum or average, and has no reduce, gather or scatter.
//
// A launch does not wait for the comparison of the ranks' calls. If they differ, results may be
// wrong until the next heartbeat, but no call on the control channel succeeds after it.
//
// A subgroup has a communicator of its own. All ranks of the group must launch the same sequence of
// collectives, each in its own subgroups, and `device` must outlive the calls of `split`.
absl::StatusOr<Group> ConnectNcclGroup(const NcclOptions& options, const NcclApi& api,
                                       CudaDevice& device, HostChannels channels);

}  // namespace shardline

#endif  // SHARDLINE_COMM_NCCL_NCCL_GROUP_H_
