#ifndef SHARDLINE_ZERO_MEMORY_FOOTPRINT_H_
#define SHARDLINE_ZERO_MEMORY_FOOTPRINT_H_

#include <cstdint>
#include <vector>

#include "zero/layout/layout.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/placement.h"
#include "zero/layout/plan.pb.h"
#include "zero/layout/sizes.h"
#include "zero/memory/memory_usage.h"

namespace shardline {

// What one rank holds in each tier.
struct Footprint {
  PerMemory<MemoryUsage> memory;
  MemoryUsage disk;

  // What is not 0.
  std::vector<MemoryUse> List() const;
};

// The most that a rank's engine holds while it trains as its options say, which is the same for all
// ranks. `on_host` says that the device is the host. With a trace, activations count too.
Footprint PredictFootprint(const EngineOptions& options, const Layout& layout, const Sizes& sizes,
                           bool on_host, const Placement& placement, const Trace* trace = nullptr);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_MEMORY_FOOTPRINT_H_
