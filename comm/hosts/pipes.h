#ifndef SHARDLINE_COMM_HOSTS_PIPES_H_
#define SHARDLINE_COMM_HOSTS_PIPES_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "comm/collective/collective.h"
#include "comm/shm/connection.h"
#include "core/device/buffer.h"

namespace shardline {

// An ordered stream of pieces from each rank to each other one: through a ring in shared memory
// within a host, and through the network between hosts. One thread at a time may use each end.
class Pipes {
 public:
  // The connection must outlive it.
  static absl::StatusOr<Pipes> Open(Connection& connection);

  // Both ends must use pieces of the same sizes. These return false once the other rank is gone,
  // or the connection has failed or is closed, and have no other deadline. `expected` says that
  // the other rank is already waiting for this piece, or sending it.
  bool Write(int rank, Piece piece, bool expected) const;
  bool Read(int rank, Piece piece, bool expected) const;

 private:
  struct Ring;

  Pipes(Connection& connection, Buffer memory);
  bool Move(int rank, Piece piece, bool writes, bool expected) const;
  bool MoveThroughRing(int member, Piece piece, bool writes) const;

  Connection* connection_;
  Buffer memory_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_HOSTS_PIPES_H_
