#ifndef SHARDLINE_ZERO_WEIGHTS_SECONDARY_SHARDS_H_
#define SHARDLINE_ZERO_WEIGHTS_SECONDARY_SHARDS_H_

#include <span>

#include "absl/status/status.h"
#include "comm/collective/collective.h"
#include "core/device/buffer.h"
#include "zero/layout/param_id.h"
#include "zero/state/context.h"

namespace shardline {

// A second, larger shard of each weight, so that a few ranks have all of it among them.
//
// A weight's first gather after its update needs all ranks, and each keeps its secondary shard of
// the result. Later gathers need only the secondary group, which is meant to be one host. All ranks
// launch the same gathers, so they agree on which kind each is. The shards rest where the primary
// ones do. They, and each `whole` below, have the weight in the type in which it travels.
class SecondaryShards {
 public:
  explicit SecondaryShards(const Context& context)
      : context_(context), shards_(context.layout.size()), valid_(context.layout.size()) {}

  // Without the memory, nothing is kept. Free needs the compute stream to be past all gathers.
  absl::Status Allocate();
  void Free();

  // Whether this rank has its shard of the weight's current values.
  bool Has(ParamId id) const { return valid_.Has(id); }
  // For such a weight: the all-gather that fills `whole`. It may queue a copy on the gather stream.
  Collective::Array Fetch(ParamId id, char* whole) const;

  // Copies the shard, if the weight has one, from `whole` on the gather stream.
  void Keep(ParamId id, const char* whole);
  // The same on the compute stream, for new values of a weight that it has.
  void Overwrite(ParamId id, const char* whole) const;
  void Invalidate(std::span<const ParamId> ids);

 private:
  int64_t OffsetOf(ParamId id) const {
    return context_.layout.rank() % context_.layout.secondary_size() * shards_[id].size();
  }

  const Context& context_;
  PerParam<Buffer> shards_;
  ParamSet valid_;
  bool allocated_ = false;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_SECONDARY_SHARDS_H_
