#ifndef SHARDLINE_COMM_START_RENDEZVOUS_H_
#define SHARDLINE_COMM_START_RENDEZVOUS_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "comm/collective/message_transport.h"
#include "comm/collective/options.pb.h"
#include "comm/shm/connection.h"
#include "comm/start/host_map.h"

namespace shardline {

// Hex digits that no other call returns.
std::string RandomName();

// A rank's connection to its group, and where the group's ranks are.
struct Membership {
  std::shared_ptr<Connection> connection;
  HostMap map;
};

// Collective. Maps the hosts by each rank's `host_id`, and connects all ranks. `transport` then
// carries what goes between hosts. Of `options` it needs the rank, the size and the deadline, at
// which it fails with the ranks that have not come.
absl::StatusOr<Membership> Rendezvous(ConnectionOptions options,
                                      const std::shared_ptr<MessageTransport>& transport,
                                      const std::string& host_id);

}  // namespace shardline

#endif  // SHARDLINE_COMM_START_RENDEZVOUS_H_
