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
  // Keeps references to all three arguments. Results of type double are seconds.
  Costs(const PlanRequest& request, const Layout& layout, const Sizes& sizes);

  // The backward passes in a step, at least 1.
  int passes() const { return passes_; }
  // The time of a collective that carries next to nothing.
  double latency() const { return machine_.link_latency_seconds(); }

  // What this rank receives in a gather of `whole_bytes`.
  int64_t GatherBytes(int64_t whole_bytes) const;
  // The time to gather a unit, and to gather a whole weight after its update.
  double Gather(const Unit& unit) const;
  double Publish(ParamId id) const;
  // What this rank sends in one reduction of the gradient, and how long that takes with its sum.
  // `wide` says that the gradient is in fp32, whatever its parameter's type.
  int64_t ReduceBytes(ParamId id, bool wide) const;
  double Reduce(ParamId id, bool wide) const;
  // How far reductions may lag before the backward pass waits.
  double Backlog() const;

  // The compute stream's time to copy a gradient into a bucket, and to add it to a local sum.
  double Pack(ParamId id) const;
  double AddLocally(ParamId id) const;

  // The time to copy `bytes` between the device and `tier`.
  double Move(int64_t bytes, Tier tier) const;
  // The size of this rank's fp32 shard of the gradient.
  int64_t GradientBytes(ParamId id) const { return layout_[id].shard_numel * kFloatBytes; }
  // The same with the moments and the master.
  int64_t StateBytes(ParamId id) const;

  // The time of an update, and the bytes that cross the link to the host and to the disk.
  struct Update {
    double seconds = 0;
    int64_t host_bytes = 0;
    int64_t disk_bytes = 0;
  };
  // The cost of updating the shard with its state and its weight in these tiers.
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
