#ifndef SHARDLINE_COMM_HOSTS_TRANSFER_THREAD_H_
#define SHARDLINE_COMM_HOSTS_TRANSFER_THREAD_H_

#include <memory>
#include <span>

#include "absl/status/status.h"
#include "comm/collective/network.h"
#include "comm/shm/connection.h"
#include "core/device/stream.h"

namespace shardline {

// Makes a lane's transfers on a thread of its own. A network's wait sees neither the deadline nor
// this host's failures, so the caller watches those meanwhile.
class TransferThread {
 public:
  // The connection must outlive it.
  explicit TransferThread(Connection& connection);

  // Returns when the pieces are free again. After an error, the connection has failed.
  absl::Status Transfer(std::span<const Network::PeerPiece> sends,
                        std::span<const Network::PeerPiece> receives, const Wait& wait);

 private:
  absl::Status Inspect(const Wait& wait, bool late) const;

  Connection& connection_;
  const std::unique_ptr<Stream> stream_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_HOSTS_TRANSFER_THREAD_H_
