#ifndef SHARDLINE_COMM_COLLECTIVE_ROUTE_H_
#define SHARDLINE_COMM_COLLECTIVE_ROUTE_H_

#include <algorithm>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "comm/collective/collective.h"

namespace shardline {

// What one rank sends to each rank and receives from each. Every collective is made of these.
struct Route {
  enum class Pattern : uint8_t {
    // Each rank may get a different piece.
    kExchange,
    // All of `sends` are the same piece.
    kMulticast,
    // All of `receives` are the same piece, which becomes the reduction of what arrives.
    kReduce,
  };
  using Pieces = absl::InlinedVector<Piece, 8>;

  // Moves no data, and so is a barrier.
  static Route Nothing(int ranks) { return {Pattern::kExchange, Pieces(ranks), Pieces(ranks)}; }
  // Each rank's `own` becomes its piece of everyone's `all`.
  static Route Multicast(Piece own, Pieces all) {
    Pieces sends(all.size(), own);
    return {Pattern::kMulticast, std::move(sends), std::move(all)};
  }
  // Everyone's `piece` becomes the root's.
  static Route Broadcast(Piece piece, int root, int rank, int ranks);

  Pattern pattern;
  // One for each rank. Either may be empty.
  Pieces sends;
  Pieces receives;
  // For a reduction. An average is the sum divided by `divisor`.
  Scalar scalar = Scalar::kUntyped;
  ReduceOp op = ReduceOp::kSum;
  double divisor = 1;
};

// The route of `rank`, or what is wrong with the call. An all-reduce becomes a reduction of the
// whole on every rank.
absl::StatusOr<Route> RouteOf(const Collective& call, int rank, int ranks);

// Cuts `count` pieces of `bytes` from the memory at `start`.
Route::Pieces EvenPieces(const void* start, int64_t bytes, int count);

// The part of `piece` from `offset`, of at most `bytes`.
inline Piece Window(Piece piece, int64_t offset, int64_t bytes) {
  offset = std::min(offset, std::ssize(piece));
  return piece.subspan(offset, std::min(bytes, std::ssize(piece) - offset));
}

// The pieces have one size, and may overlap.
void Copy(Piece from, Piece to);

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_ROUTE_H_
