#ifndef SHARDLINE_ZERO_WEIGHTS_WHOLE_WEIGHTS_H_
#define SHARDLINE_ZERO_WEIGHTS_WHOLE_WEIGHTS_H_

#include <span>

#include "absl/status/status.h"
#include "core/device/buffer.h"
#include "zero/layout/rounds.h"
#include "zero/state/buffer_table.h"
#include "zero/state/context.h"

namespace shardline {

// The weights of which every rank keeps its own whole copy. Each rank updates its shard in place.
class WholeWeights {
 public:
  explicit WholeWeights(const Context& context);
  // Allocates the weights, and the buffer in which small ones are published. It must come first.
  absl::Status Allocate();

  // Frees all that, values included, until the next Allocate.
  void Free();
  bool allocated() const { return allocated_; }

  // The whole of a weight that is not sharded, and this rank's part of it.
  const Buffer& operator[](ParamId id) const { return weights_[id]; }
  Location Shard(ParamId id) const { return weights_.Locate(id); }

  // Collective, on the reduce stream. Gives every rank the other owners' shards of `ids`.
  void Publish(std::span<const ParamId> ids);

 private:
  void PublishTogether(const Round& round);
  Collective AllGather(const Round& round, char* rows, int64_t row_bytes) const;

  const Context& context_;
  BufferTable weights_;
  Buffer staging_;
  bool allocated_ = false;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_WHOLE_WEIGHTS_H_
