#ifndef SHARDLINE_COMM_HOSTS_HOST_CHANNELS_H_
#define SHARDLINE_COMM_HOSTS_HOST_CHANNELS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/collective/group.h"
#include "comm/shm/connection.h"

namespace shardline {

// Opens all that a Group needs. It has shared memory if the ranks are on one host.
absl::StatusOr<HostChannels> OpenHostChannels(const std::shared_ptr<Connection>& connection);

// Collective. Narrows the connection's `channels` to this rank's part, which is a run of
// `data_ranks` ranks, or all if that is 0. If there are several parts, the control channel becomes
// `everyone`.
absl::Status NarrowToPart(const std::shared_ptr<Connection>& connection, int data_ranks,
                          HostChannels& channels);

}  // namespace shardline

#endif  // SHARDLINE_COMM_HOSTS_HOST_CHANNELS_H_
