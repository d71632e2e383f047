#ifndef SHARDLINE_ZERO_CHECKPOINT_REGIONS_H_
#define SHARDLINE_ZERO_CHECKPOINT_REGIONS_H_

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace shardline {

// The first index, and the one after the last.
using IndexRange = std::pair<int64_t, int64_t>;
// A part of an array: for each dimension the ranges of its indices, in the order that it has them.
using ArrayRegion = std::vector<std::vector<IndexRange>>;

ArrayRegion WholeRegion(std::span<const int64_t> shape);
// Whether it has the shape's dimensions, lies within it, and has no index twice. The functions
// below need that.
bool FitsShape(const ArrayRegion& region, std::span<const int64_t> shape);

std::vector<int64_t> ShapeOf(const ArrayRegion& region);
int64_t ElementsOf(const ArrayRegion& region);
bool Overlap(const ArrayRegion& a, const ArrayRegion& b);

// Elements that follow one another in two flattened regions, with their first place in each.
struct CommonRun {
  int64_t wanted;
  int64_t stored;
  int64_t count;
};

// Visits what `stored` has of the flat elements of `wanted` from `begin` to `end`, in the order of
// `wanted`. It takes time for the runs and the ranges, and none for the elements.
absl::Status ForEachCommonRun(const ArrayRegion& wanted, int64_t begin, int64_t end,
                              const ArrayRegion& stored,
                              absl::FunctionRef<absl::Status(const CommonRun&)> visit);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_REGIONS_H_
