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
//
// A ring has a count of the bytes written and one of the bytes read, and only one end changes each:
// 1. An end waits until the other's count leaves it room, or gives it data.
// 2. It copies at most a quarter of the ring, so that both ends copy at the same time.
// 3. It adds to its own count, and wakes the other end.
// A reader still gets what a rank wrote before it exited.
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
