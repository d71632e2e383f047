#ifndef SHARDLINE_COMM_COLLECTIVE_COLLECTIVE_H_
#define SHARDLINE_COMM_COLLECTIVE_COLLECTIVE_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/kernels/combine_job.h"

namespace shardline {

// A range of memory. Owns nothing.
using Piece = std::span<char>;

// One operation that all ranks of a group take part in. With W ranks, and pieces of `bytes`:
struct Collective {
  enum class Kind : uint8_t {
    kBarrier,
    // The root's `receive` replaces everyone's.
    kBroadcast,
    // Each rank's `send` goes to its place in everyone's `receive`, of W pieces. `send` may be
    // that place.
    kAllGather,
    // Piece j of rank i's `send` becomes piece i of rank j's `receive`.
    kAllToAll,
    // Rank j's `receive` becomes the reduction of everyone's piece j of `send`, and may be its own.
    kReduceScatter,
    // `receive` becomes the reduction of everyone's `receive`, with the same bits on all ranks.
    kAllReduce,
    // The same for the root alone.
    kReduce,
    // Rank i's `send` becomes piece i of the root's `receive`.
    kGather,
    // Piece j of the root's `send` becomes rank j's `receive`.
    kScatter,
  };

  // The buffers of an all-gather.
  struct Array {
    const void* send;
    void* receive;
    int64_t bytes;
  };

  Kind kind = Kind::kBarrier;
  // What the operation is for, in words. Ranks must agree on it, and errors quote it.
  std::string label;
  const void* send = nullptr;
  void* receive = nullptr;
  int64_t bytes = 0;
  int root = 0;
  ReduceOp op = ReduceOp::kSum;
  Scalar scalar = Scalar::kUntyped;
  // A digest of what the rank has done before, on which the ranks must agree too.
  uint64_t history = 0;
  // What an all-gather moves besides `send`, as a part of the same operation.
  std::vector<Array> further;

  // The rest is for a Channel only, except that any all-to-all may have `sends` and `receives`.

  // What errors say in the label's place. It may differ between the ranks.
  std::string purpose;

  // Where `send` or `receive` stands for W pieces, these may replace it. Their sizes may differ.
  std::vector<Piece> sends;
  std::vector<Piece> receives;
  // The data is on a GPU and travels by other means, so the ranks only compare their calls.
  bool on_gpu = false;
  // If positive, it replaces the connection's.
  double timeout_s = 0;
  // A rank's exit ends the wait only once no other rank of its host is missing.
  bool wait_for_all = false;

  // Whether the kind uses `op`, and whether it uses `root`.
  bool reduces() const;
  bool has_root() const;
  // The sizes of `send` and `receive` in a group of `ranks`, on the root if there is one.
  int64_t send_bytes(int ranks) const;
  int64_t receive_bytes(int ranks) const;
};

// As in "all-reduce (sum) of 8 float32" or, if it is untyped and has a label, "the gather of
// 'fc.weight' (all-gather, 512 bytes)". `job_root` is what to call the root.
std::string Describe(const Collective& call, int job_root);
inline std::string Describe(const Collective& collective) {
  return Describe(collective, collective.root);
}

// As in "8 float32".
std::string DescribeElements(int64_t bytes, Scalar scalar);

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_COLLECTIVE_H_
