#ifndef SHARDLINE_COMM_SHM_GROUP_H_
#define SHARDLINE_COMM_SHM_GROUP_H_

#include "absl/status/statusor.h"
#include "comm/group.h"
#include "comm/options.pb.h"

namespace shardline {

// Collective. Connects ranks that share a host, a user, and network and process id namespaces.
// It uses no space in /dev/shm.
absl::StatusOr<HostChannels> ConnectShm(const ShmOptions& options);

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_GROUP_H_
