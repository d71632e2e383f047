#ifndef SHARDLINE_ZERO_CHECKPOINT_CODED_ARRAYS_H_
#define SHARDLINE_ZERO_CHECKPOINT_CODED_ARRAYS_H_

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/kernels/dtype.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/piece_map.h"

// How a checkpoint holds coded moments: an array with a byte for each element, and a companion with
// a scale for each block.

namespace shardline {

// The companion's key is this and then the array's.
constexpr std::string_view kScalesPrefix = "scales/";

// Makes `array` one of `dtype`, which a moment or a weight may have.
void SetStoredType(Manifest::Array& array, DType dtype);

// The coded type of an array whose encoding is one of this release's, and well formed.
std::optional<DType> CodedTypeOf(const Manifest::Array& array);

// The name of the dtype in which a reader gives the array's values.
std::string_view ValueTypeOf(const Manifest::Array& array);

struct ScalesArray {
  Manifest::Array array;  // Without a cut.
  std::vector<StoredRegion> regions;
};

// The companion of a coded array that has these regions. Each scale is in the file of its block.
ScalesArray MakeScales(const Manifest::Array& array, std::span<const StoredRegion> regions);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CODED_ARRAYS_H_
