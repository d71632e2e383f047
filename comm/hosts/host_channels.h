#ifndef SHARDLINE_COMM_HOSTS_HOST_CHANNELS_H_
#define SHARDLINE_COMM_HOSTS_HOST_CHANNELS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/collective/group.h"
#include "comm/shm/connection.h"

namespace shardline {

// Opens all that a Group needs. It has shared memory if the ranks are on one host.
absl::StatusOr<HostChannels> OpenHostChannels(const std::shared_ptr<Connection>& connection);

}  // namespace shardline

#endif  // SHARDLINE_COMM_HOSTS_HOST_CHANNELS_H_
