#ifndef SHARDLINE_COMM_COLLECTIVE_NETWORK_H_
#define SHARDLINE_COMM_COLLECTIVE_NETWORK_H_

#include <optional>
#include <span>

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
  };

  // How long after its own deadline a caller lets the network give up.
  static constexpr double kLastResortS = 20;

  virtual ~Network() = default;

  // Sends and receives all at once, with at most one piece to and one from each rank. Within a
  // lane, pieces between two ranks keep their order. Returns a rank that could not be reached,
  // if any; the other pieces may then move until Disconnect. Disconnect also ends the wait, as does
  // `timeout_s`, which may be infinite.
  virtual std::optional<int> Transfer(Lane lane, std::span<const PeerPiece> sends,
                                      std::span<const PeerPiece> receives, double timeout_s) = 0;

  // Makes all transfers with this rank fail, here and on the other hosts.
  virtual void Disconnect() = 0;

  // A rank sees only those that it waits for, which may be waiting themselves. So this tells the
  // other hosts of its failure, and returns the group's true one, with its Failure payload. It
  // takes a few seconds at most.
  virtual absl::Status Explain(const absl::Status& failure) = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_NETWORK_H_
