#ifndef SHARDLINE_COMM_COLLECTIVE_H_
#define SHARDLINE_COMM_COLLECTIVE_H_

#include <cstdint>
#include <string>

namespace shardline {

// One operation that all ranks of a group take part in. With W ranks:
struct Collective {
  enum class Kind : uint8_t {
    kBarrier,
    // The root's `receive`, of `bytes`, replaces everyone's.
    kBroadcast,
    // Each rank's `send`, of `bytes`, goes to its place in everyone's `receive`, of W * `bytes`.
    // `send` may be that place.
    kAllGather,
    // Piece j of rank i's `send` becomes piece i of rank j's `receive`. Pieces are `bytes` long.
    kAllToAll,
    // Rank j's `receive` becomes the fp32 sum of everyone's piece j of `send`.
    kReduceScatter,
    // `receive` becomes the fp32 sum of everyone's `receive`, with the same bits on all ranks.
    kAllReduce,
  };

  Kind kind = Kind::kBarrier;
  // What the operation is for, in words. Ranks must agree on it, and errors quote it.
  std::string label;
  const void* send = nullptr;
  void* receive = nullptr;
  int64_t bytes = 0;
  int root = 0;
  // Makes a sum an average.
  bool average = false;
  // A digest of what the rank has done before, on which the ranks must agree too.
  uint64_t history = 0;

  int64_t send_bytes(int ranks) const;
  int64_t receive_bytes(int ranks) const;
};

// As in "the gather of 'fc.weight' (all-gather, 512 bytes)".
std::string Describe(const Collective& collective);

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_H_
