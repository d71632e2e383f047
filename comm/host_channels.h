#ifndef SHARDLINE_COMM_HOST_CHANNELS_H_
#define SHARDLINE_COMM_HOST_CHANNELS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/connection.h"
#include "comm/group.h"

namespace shardline {

// Opens all that a Group needs. It has shared memory if the ranks are on one host.
absl::StatusOr<HostChannels> OpenHostChannels(const std::shared_ptr<Connection>& connection);

}  // namespace shardline

#endif  // SHARDLINE_COMM_HOST_CHANNELS_H_
