#ifndef SHARDLINE_ZERO_CONTEXT_H_
#define SHARDLINE_ZERO_CONTEXT_H_

#include <cstdint>

#include "comm/group.h"
#include "core/device.h"
#include "core/stream.h"
#include "zero/layout.h"
#include "zero/ledger.h"
#include "zero/options.pb.h"

namespace shardline {

// What the parts of one engine share. The engine owns all of it.
struct Context {
  const EngineOptions& options;
  const Layout& layout;
  Device& device;
  Ledger& ledger;
  Kernels& kernels;
  Group& group;
  Stream& compute;  // The caller's. Packs gradients.
  Stream& gather;   // Runs group.gather.
  Stream& reduce;   // Runs group.reduce, the sums and the update.
  Stream& copy;     // Brings results to the host.
  // The widest round, in elements.
  int64_t max_width;

  double predivide_factor() const {
    return options.predivide_factor() > 0 ? options.predivide_factor() : 1;
  }

  // Enough for the widest round in fp32.
  int64_t bucket_bytes() const { return max_width * layout.owners() * SizeOf(DType::kFloat32); }
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CONTEXT_H_
