#ifndef SHARDLINE_COMM_GLOO_GLOO_LINKS_H_
#define SHARDLINE_COMM_GLOO_GLOO_LINKS_H_

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "comm/collective/network.h"

namespace shardline {

class Dialer;

// One rank's connections to the others through Gloo, of which only the sends and receives are used.
// Each lane has its own sockets and its own thread. Two ranks are connected when they first have a
// transfer on a lane. Thread-safe, apart from Listen.
//
// Gloo's waits can be ended only from outside, and miss a break in a piece that has begun to move.
// So a thread of this object's interrupts them after each nap. The waiter then asks its caller
// whether to go on, and looks at a receive that is never answered, which does notice a break.
class GlooLinks {
 public:
  GlooLinks(int rank, int size);
  ~GlooLinks();

  // Opens a lane on `interface`, or if that is empty at the address of this host's name. All ranks
  // open the same lanes, in the same order.
  absl::Status Listen(Lane lane, const std::string& interface);
  // Bytes that tell where this rank's lanes listen.
  std::string address() const;

  // Collective. Rank 0 gives all ranks' addresses, joined in their order. They spread down a binary
  // tree, which also tests every rank's address. Only Disconnect ends the wait for a late rank.
  absl::Status Connect(std::string_view addresses);

  // As in Network.
  std::optional<int> Transfer(Lane lane, std::span<const Network::PeerPiece> sends,
                              std::span<const Network::PeerPiece> receives,
                              Network::KeepWaiting keep_waiting);
  absl::Status Obstacle(Lane lane, int rank) const;
  void Disconnect();

  // Whether a connection to `rank` has closed, at either end, or was refused.
  bool IsCutOff(int rank) const;
  // Begins to connect to `rank`, so that IsCutOff will notice its exit.
  void Watch(int rank);

 private:
  class LaneLinks;

  const int rank_;
  const int size_;
  std::array<std::unique_ptr<LaneLinks>, kLanes> lanes_;
  std::optional<Lane> first_lane_;
  std::unique_ptr<Dialer> dialer_;
  absl::Notification stop_;
  std::thread interrupter_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_GLOO_GLOO_LINKS_H_
