#ifndef SHARDLINE_COMM_COLLECTIVE_NETWORK_H_
#define SHARDLINE_COMM_COLLECTIVE_NETWORK_H_

#include <cstdint>
#include <optional>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "comm/collective/collective.h"
#include "comm/collective/lane.h"

namespace shardline {

// Carries bytes between ranks on different hosts, such as through Gloo. Thread-safe.
class Network {
 public:
  // What goes to one rank, or comes from it.
  struct PeerPiece {
    int rank;
    Piece piece;  // Not empty.
    // It meets only a piece with the same tag. So the pieces of two subgroups are never confused.
    uint64_t tag = 0;
  };

  // Is called on the waiting thread, about once a nap. Returns whether the wait should go on.
  using KeepWaiting = absl::FunctionRef<bool()>;

  virtual ~Network() = default;

  // Sends and receives all at once, with at most one piece to and one from each rank. Within a
  // lane and a tag, pieces between two ranks keep their order. Returns a rank that could not be
  // reached or was given up on, if any. The other pieces may then move until Disconnect, which also
  // ends the wait.
  virtual std::optional<int> Transfer(Lane lane, std::span<const PeerPiece> sends,
                                      std::span<const PeerPiece> receives,
                                      KeepWaiting keep_waiting) = 0;

  // What has kept this rank from connecting to a `rank` that Transfer has returned, such as a limit
  // of this process. OK if that rank has exited or closed its connection.
  virtual absl::Status Obstacle(Lane /*lane*/, int /*rank*/) const { return absl::OkStatus(); }

  // Makes all transfers with this rank fail, here and on the other hosts.
  virtual void Disconnect() = 0;

  // A rank sees only those that it waits for, which may be waiting themselves. So this tells the
  // other hosts of its failure, and returns the group's true one, with its Failure payload. It
  // takes a few seconds at most.
  virtual absl::Status Explain(const absl::Status& failure) = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_NETWORK_H_
