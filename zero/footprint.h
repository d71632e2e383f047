#ifndef SHARDLINE_ZERO_FOOTPRINT_H_
#define SHARDLINE_ZERO_FOOTPRINT_H_

#include <cstdint>

#include "zero/holdings.h"
#include "zero/layout.h"
#include "zero/options.pb.h"
#include "zero/sizes.h"

namespace shardline {

// The most that one rank's engine holds in each tier while it trains as its options say. It is the
// same for all ranks.
struct Footprint {
  PerMemory<Holdings> memory;
  int64_t weights_on_disk = 0;
  int64_t state_on_disk = 0;
};

// `on_host` says that the device is the host.
Footprint PredictFootprint(const EngineOptions& options, const Layout& layout, const Sizes& sizes,
                           bool on_host);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_FOOTPRINT_H_
