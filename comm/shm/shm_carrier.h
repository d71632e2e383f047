#ifndef SHARDLINE_COMM_SHM_SHM_CARRIER_H_
#define SHARDLINE_COMM_SHM_SHM_CARRIER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/collective/carrier.h"
#include "comm/shm/connection.h"

namespace shardline {

// A carrier among the members of this rank's host, whose routes have a piece for each member.
// It reduces in their order. The connection must outlive it.
absl::StatusOr<std::unique_ptr<Carrier>> MakeShmCarrier(Connection& connection);

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_SHM_CARRIER_H_
