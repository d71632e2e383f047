#ifndef SHARDLINE_COMM_COLLECTIVE_MESSAGE_TRANSPORT_H_
#define SHARDLINE_COMM_COLLECTIVE_MESSAGE_TRANSPORT_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace shardline {

// Messages between ranks, through a store or MPI. Those of one topic from one rank to another keep
// their order. No call waits for another rank. Thread-safe.
class MessageTransport {
 public:
  virtual ~MessageTransport() = default;

  // Queues a message for rank `to`.
  virtual absl::Status Send(int to, const std::string& topic, std::string bytes) = 0;
  // Takes the next message of the topic from rank `from`, if one has come.
  virtual absl::StatusOr<std::optional<std::string>> Receive(int from,
                                                             const std::string& topic) = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_MESSAGE_TRANSPORT_H_
