#ifndef SHARDLINE_ZERO_GRADIENTS_REPLICA_EXCHANGE_H_
#define SHARDLINE_ZERO_GRADIENTS_REPLICA_EXCHANGE_H_

#include <span>
#include <string>

#include "absl/status/status.h"
#include "core/device/buffer.h"
#include "core/kernels/jobs.h"
#include "zero/gradients/round_coder.h"
#include "zero/layout/rounds.h"
#include "zero/state/context.h"

namespace shardline {

// Replaces gradient shards by their average over the replicas, with the same bits on all of them.
//
// It takes an average and not a sum, so that it may come at any time and more than once: what the
// replicas have in common from an earlier exchange passes through the next one unchanged.
//
// Quantised gradients are the exception, and are rounded by every exchange. They go out in int4 and
// come back in int8, where the error is that of one value, and no longer averaged over replicas.
class ReplicaExchange {
 public:
  ReplicaExchange(const Context& context, const RoundCoder& coder)
      : context_(context), coder_(coder) {}

  // Allocates the row in which shards travel, if any domain has replicas. It must come first.
  absl::Status Allocate();
  // Frees that. The replica stream must be idle.
  void Free() { row_ = {}; }

  // Collective. Exchanges garbage, so that NCCL allocates its buffers while there is room for them.
  void Connect();

  // Collective, on the replica stream. `jobs` have the `to`, `count` and squares of each segment of
  // the round, and their other fields do not matter.
  void Average(const Round& round, std::span<const SumJob> jobs);

 private:
  DType TypeFor(DType round) const {
    return context_.options.has_communication_type() || IsCoded(round) ? round : DType::kFloat32;
  }
  // These average the row's elements, or leave their sum, and return where the result lies.
  Elements SumInTransit(Communicator& replicas, int64_t width, const std::string& label);
  Elements AverageNarrow(Communicator& replicas, const Round& round, const std::string& label);

  const Context& context_;
  const RoundCoder& coder_;
  Buffer row_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_GRADIENTS_REPLICA_EXCHANGE_H_
