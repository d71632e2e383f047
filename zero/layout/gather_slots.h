#ifndef SHARDLINE_ZERO_LAYOUT_GATHER_SLOTS_H_
#define SHARDLINE_ZERO_LAYOUT_GATHER_SLOTS_H_

#include <algorithm>
#include <cstdint>

#include "zero/layout/layout.h"
#include "zero/layout/placement.h"

namespace shardline {

// The memory through which the units that are not kept pass: a slot for the unit that is in use,
// and one for each that is gathered ahead of it.
struct GatherSlots {
  GatherSlots(const Layout& layout, const Placement& placement) {
    int64_t passing = 0;
    int64_t largest = 1;
    for (const Unit& unit : layout.units()) {
      if (placement.Keeps(layout, unit)) continue;
      ++passing;
      largest = std::max(largest, unit.numel);
      slot_bytes = std::max(slot_bytes, unit.bytes);
    }
    if (placement.prefetch != Placement::kNoPrefetch) {
      ahead = std::max<int64_t>(std::min(placement.prefetch / largest, passing), 1);
    }
    count = std::min(passing, ahead + 1);
  }

  int64_t bytes() const { return count * slot_bytes; }

  // How many units are prefetched. The next one always is, however large, unless prefetch is off.
  int64_t ahead = 0;
  int64_t count = 0;
  int64_t slot_bytes = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_GATHER_SLOTS_H_
