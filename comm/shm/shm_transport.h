#ifndef SHARDLINE_COMM_SHM_SHM_TRANSPORT_H_
#define SHARDLINE_COMM_SHM_SHM_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/collective/lane_transport.h"
#include "comm/shm/connection.h"

namespace shardline {

// A transport among the members of this rank's host, whose routes have a piece for each member.
// It reduces in their order. The connection must outlive it.
absl::StatusOr<std::unique_ptr<LaneTransport>> MakeShmTransport(Connection& connection);

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_SHM_TRANSPORT_H_
