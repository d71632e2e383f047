#ifndef SHARDLINE_ZERO_PLANNER_COSTS_H_
#define SHARDLINE_ZERO_PLANNER_COSTS_H_

#include <cstdint>

#include "zero/layout/layout.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/plan.pb.h"
#include "zero/layout/sizes.h"

namespace shardline {

// The bytes and seconds of each thing that the engine does for one parameter, on one rank.
class Costs {
 public:
  Costs(const PlanRequest& request, const Layout& layout, const Sizes& sizes);

  // At least 1.
  int passes() const { return passes_; }
  double latency() const { return machine_.link_latency_seconds(); }

  int64_t GatherBytes(ParamId id) const;
  double Gather(ParamId id) const;
  // `wide` says that the gradient is in fp32, whatever its parameter's type.
  int64_t ReduceBytes(ParamId id, bool wide) const;
  double Reduce(ParamId id, bool wide) const;
  // How far reductions may lag before the backward pass waits.
  double Backlog() const;

  // On the compute stream.
  double Pack(ParamId id) const;
  double AddLocally(ParamId id) const;

  // Between the device and `tier`.
  double Move(int64_t bytes, Tier tier) const;
  int64_t GradientBytes(ParamId id) const { return layout_[id].shard_numel * kFloatBytes; }
  // With the moments and the master.
  int64_t StateBytes(ParamId id) const;

  struct Update {
    double seconds = 0;
    int64_t host_bytes = 0;
    int64_t disk_bytes = 0;
  };
  Update UpdateIn(ParamId id, Tier state, Tier weights) const;

 private:
  double Touch(int64_t bytes) const { return static_cast<double>(bytes) / machine_.memory_rate(); }
  double Transfer(int64_t bytes) const;

  const EngineOptions& options_;
  const Machine& machine_;
  const Layout& layout_;
  const Sizes& sizes_;
  const int passes_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNER_COSTS_H_
