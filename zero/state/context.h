#ifndef SHARDLINE_ZERO_STATE_CONTEXT_H_
#define SHARDLINE_ZERO_STATE_CONTEXT_H_

#include <cstdint>

#include "comm/collective/group.h"
#include "core/device/device.h"
#include "core/device/stream.h"
#include "zero/layout/layout.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/sizes.h"
#include "zero/memory/ledger.h"
#include "zero/state/ranges.h"
#include "zero/state/subgroups.h"
#include "zero/tiers/tiers.h"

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
  const Subgroups& subgroups;
  Ranges& ranges;
  Stream& compute;    // The caller's. Packs gradients.
  Stream& gather;     // Runs the gathers.
  Stream& reduce;     // Runs the rounds, the sums and the update.
  Stream& copy;       // Brings results and offloaded gradients to the host.
  Stream& replicate;  // Runs the replicas' exchanges.

  // The ranks among which the domain's weights are gathered and its gradients reduced.
  const Subgroup& shard_group(int domain = 0) const { return subgroups.ShardGroup(domain, group); }

  // What gradients are divided by before they travel. It is 1 unless set.
  double predivide_factor() const {
    return options.predivide_factor() > 0 ? options.predivide_factor() : 1;
  }

  // The size of one bucket of gradients.
  int64_t bucket_bytes() const { return sizes.bucket_bytes(layout); }
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_STATE_CONTEXT_H_
