#ifndef SHARDLINE_ZERO_LAYOUT_GATHER_STAGING_H_
#define SHARDLINE_ZERO_LAYOUT_GATHER_STAGING_H_

#include <algorithm>
#include <cstdint>

#include "zero/layout/layout.h"

// The sizes of weights in the form in which they travel for the passes.

namespace shardline {

// All shards of the weight.
inline int64_t TravellingBytes(const Layout& layout, ParamId id) {
  return layout[id].gather_bytes() * layout.owners(id);
}

// The staging buffer in which a unit's codes arrive. It is 0 if all weights travel as they are.
inline int64_t CodeStagingBytes(const Layout& layout) {
  int64_t most = 0;
  for (const Unit& unit : layout.units()) {
    int64_t bytes = 0;
    for (const ParamId id : unit.params) {
      if (IsCoded(layout[id].gather_dtype)) bytes += TravellingBytes(layout, id);
    }
    most = std::max(most, bytes);
  }
  return most;
}

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_GATHER_STAGING_H_
