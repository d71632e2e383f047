#ifndef SHARDLINE_COMM_GLOO_GLOO_LINKS_H_
#define SHARDLINE_COMM_GLOO_GLOO_LINKS_H_

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "comm/collective/network.h"

namespace shardline {

// One rank's connections to all others through Gloo, of which only the sends and receives are used.
// Each lane has its own sockets and its own thread. Thread-safe, once its lanes are connected.
//
// Gloo's waits can be ended only from outside, and miss a break in a piece that has begun to move.
// So a thread of this object's interrupts them after each nap. The waiter then asks its caller
// whether to go on, and looks at a receive that is never answered, which does notice a break.
class GlooLinks {
 public:
  // Where the ranks leave their addresses. `get` waits for its key.
  struct Store {
    std::function<absl::Status(const std::string& key, const std::string& value)> set;
    std::function<absl::StatusOr<std::string>(const std::string& key)> get;
  };

  GlooLinks(int rank, int size);
  ~GlooLinks();

  // Collective. Listens on `interface`, or if that is empty at the address of this host's name.
  absl::Status Connect(Lane lane, const Store& store, const std::string& interface,
                       double timeout_s);

  // As in Network.
  std::optional<int> Transfer(Lane lane, std::span<const Network::PeerPiece> sends,
                              std::span<const Network::PeerPiece> receives,
                              Network::KeepWaiting keep_waiting);
  void Disconnect();

  // Whether a connection to `rank` has closed, at either end.
  bool IsCutOff(int rank) const;

 private:
  class LaneLinks;

  const int rank_;
  const int size_;
  std::array<std::unique_ptr<LaneLinks>, kLanes> lanes_;
  absl::Notification stop_;
  std::thread interrupter_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_GLOO_GLOO_LINKS_H_
