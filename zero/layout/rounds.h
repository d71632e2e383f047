#ifndef SHARDLINE_ZERO_LAYOUT_ROUNDS_H_
#define SHARDLINE_ZERO_LAYOUT_ROUNDS_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/kernels/dtype.h"
#include "zero/layout/layout.h"
#include "zero/layout/param_id.h"

namespace shardline {

// The same range of every owner's shard of one parameter.
struct Segment {
  ParamId id;
  int64_t begin;   // In the shard.
  int64_t length;  // With padding.
  int64_t column;  // In the bucket's rows.
};

// What one collective carries: a bucket with a row of `width` elements for each owner.
struct Round {
  DType dtype = DType::kFloat32;
  int64_t width = 0;
  std::vector<Segment> segments;
  int domain = 0;
};

// Packs parameters into rounds no wider than `max_width`, a multiple of kBlockElements, times their
// domain's `widening`. Each travels in its `dtype`.
//
// Parameters of one dtype and domain share a round while they fit. One that is too wide gets rounds
// of its own, so that it never waits for another. Rounds come in the order of their last
// parameters.
std::vector<Round> MakeRounds(const Layout& layout, std::span<const ParamId> order,
                              int64_t max_width, DType Param::* dtype = &Param::round_dtype);

// The elements of `segment` in `owner`'s shard that are not padding.
int64_t Filled(const Layout& layout, const Segment& segment, int owner);

// Whether it ends its parameter's shards.
inline bool IsLast(const Layout& layout, const Segment& segment) {
  return segment.begin + segment.length == layout[segment.id].shard_numel;
}

// As in "'fc.weight' and 3 more".
std::string Describe(const Layout& layout, const Round& round);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_ROUNDS_H_
