#ifndef SHARDLINE_COMM_NCCL_GROUP_H_
#define SHARDLINE_COMM_NCCL_GROUP_H_

#include "absl/status/statusor.h"
#include "comm/group.h"
#include "comm/nccl_api.h"
#include "comm/options.pb.h"
#include "core/cuda_device.h"

namespace shardline {

// Collective. A group whose gathers and reductions go through NCCL, on streams of `device`. The
// host channels carry control and the watchdog's heartbeat. When the group fails, so does the
// device.
//
// It reduces only fp32, by sum or average, and has no reduce, gather or scatter.
//
// A launch does not wait for the comparison of the ranks' calls. If they differ, results may be
// wrong until the next heartbeat, but no call on the control channel succeeds after it.
absl::StatusOr<Group> ConnectNcclGroup(const NcclOptions& options, const NcclApi& api,
                                       CudaDevice& device, HostChannels channels);

}  // namespace shardline

#endif  // SHARDLINE_COMM_NCCL_GROUP_H_
