#ifndef SHARDLINE_ZERO_CONTEXT_H_
#define SHARDLINE_ZERO_CONTEXT_H_

#include <cstdint>

#include "comm/group.h"
#include "core/device.h"
#include "core/stream.h"
#include "zero/layout.h"
#include "zero/ledger.h"
#include "zero/options.pb.h"
#include "zero/sizes.h"
#include "zero/tiers.h"

namespace shardline {

// What the parts of one engine share. The engine owns all of it.
struct Context {
  const EngineOptions& options;
  const Layout& layout;
  const Sizes& sizes;
  Device& device;
  Ledger& ledger;
  Tiers& tiers;
  Kernels& kernels;
  Group& group;
  Stream& compute;  // The caller's. Packs gradients.
  Stream& gather;   // Runs group.gather.
  Stream& reduce;   // Runs group.reduce, the sums and the update.
  Stream& copy;     // Brings results and offloaded gradients to the host.

  double predivide_factor() const {
    return options.predivide_factor() > 0 ? options.predivide_factor() : 1;
  }

  int64_t bucket_bytes() const { return sizes.bucket_bytes(layout); }
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CONTEXT_H_
