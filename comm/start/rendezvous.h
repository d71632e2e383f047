#ifndef SHARDLINE_COMM_START_RENDEZVOUS_H_
#define SHARDLINE_COMM_START_RENDEZVOUS_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "comm/collective/message_transport.h"
#include "comm/collective/options.pb.h"
#include "comm/shm/connection.h"

namespace shardline {

// The same for processes that can share memory: it stands for the host, the container and the user.
std::string OwnHostId();

// Collective. Finds the ranks that have the same `place`, and connects all. Of `options` it needs
// the rank, the size and the deadline.
absl::StatusOr<std::shared_ptr<Connection>> Rendezvous(
    ConnectionOptions options, const std::shared_ptr<MessageTransport>& transport,
    const std::string& place);

// Hex digits that no other call returns.
std::string RandomName();

}  // namespace shardline

#endif  // SHARDLINE_COMM_START_RENDEZVOUS_H_
