#ifndef SHARDLINE_COMM_SHM_SHM_TRANSPORT_H_
#define SHARDLINE_COMM_SHM_SHM_TRANSPORT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/collective/lane_transport.h"
#include "comm/shm/team.h"

namespace shardline {

// A transport among a team's members on this rank's host, whose routes have a piece for each
// member. It reduces in their order. The team must outlive it.
absl::StatusOr<std::unique_ptr<LaneTransport>> MakeShmTransport(Team& team, int64_t slot_bytes);

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_SHM_TRANSPORT_H_
