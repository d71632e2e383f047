#ifndef SHARDLINE_ZERO_FOOTPRINT_H_
#define SHARDLINE_ZERO_FOOTPRINT_H_

#include <cstdint>
#include <vector>

#include "zero/holdings.h"
#include "zero/layout.h"
#include "zero/options.pb.h"
#include "zero/placement.h"
#include "zero/plan.pb.h"
#include "zero/sizes.h"

namespace shardline {

// What one rank holds in each tier.
struct Footprint {
  PerMemory<Holdings> memory;
  Holdings disk;

  // What is not 0.
  std::vector<MemoryUse> List() const;
};

// The most that a rank's engine holds while it trains as its options say, which is the same for all
// ranks. `on_host` says that the device is the host. With a trace, activations count too.
Footprint PredictFootprint(const EngineOptions& options, const Layout& layout, const Sizes& sizes,
                           bool on_host, const Placement& placement, const Trace* trace = nullptr);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_FOOTPRINT_H_
