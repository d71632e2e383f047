#ifndef SHARDLINE_ZERO_PLANNER_COSTS_H_
#define SHARDLINE_ZERO_PLANNER_COSTS_H_

#include <cstdint>
#include <vector>

#include "zero/layout/layout.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/plan.pb.h"
#include "zero/layout/sizes.h"

namespace shardline {

// The links of `domain`, with none left out.
Machine::Links CompleteLinks(const Machine& machine, int domain);

// The bytes and seconds of each thing that the engine does for one parameter, on one rank.
class Costs {
 public:
  // Keeps references to all three arguments. Results of type double are seconds.
  Costs(const PlanRequest& request, const Layout& layout, const Sizes& sizes);

  // The backward passes in a step, at least 1.
  int passes() const { return passes_; }

  // The first gather of a weight after its update is among its shard group. Later ones take its
  // secondary shards, if it has any.
  enum class Turn : uint8_t { kFirst, kLater };
  bool IsSecondary(ParamId id, Turn turn) const {
    return turn == Turn::kLater && layout_.SecondaryBytes(id) > 0;
  }
  // What this rank receives in a gather of the weight.
  int64_t GatherBytes(ParamId id, Turn turn) const;
  // The time to gather a unit, with any encoding and decoding, and to gather a whole weight after
  // its update.
  double Gather(const Unit& unit, Turn turn) const;
  double Publish(ParamId id) const;
  // What this rank sends in one reduction of the gradient, and how long that takes with its sum.
  // `wide` says that the gradient is in fp32, whatever its parameter's type.
  struct Sent {
    int64_t on_link = 0;
    int64_t within_host = 0;  // Exact rows, before their sums leave the host in int4.
  };
  Sent ReduceBytes(ParamId id, bool wide) const;
  double Reduce(ParamId id, bool wide) const;
  // What this rank sends in the replicas' all-reduce of its shard, and how long that takes.
  int64_t AverageBytes(ParamId id) const;
  double Average(ParamId id) const;
  // How far reductions may lag before the backward pass waits.
  double Backlog() const;

  // The compute stream's time to copy a gradient into a bucket, and to add it to a local sum.
  double Pack(ParamId id) const;
  double AddLocally(ParamId id) const;

  // The time to copy `bytes` between the device and `tier`.
  double Move(int64_t bytes, Tier tier) const;
  // The size of this rank's shard in fp32, as gradients are summed.
  int64_t SumBytes(ParamId id) const { return layout_[id].shard_numel * kFloatBytes; }
  // The size at rest of the shard's gradient, its master and the optimizer's state.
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
  double Transfer(int64_t bytes, const Link& link) const;
  // The size of a row that is not coded.
  int64_t ExactRowBytes(ParamId id, bool wide) const;
  // The hosts that the shard group lies on, if EngineOptions.ranks_on_host of it fill each.
  int Hosts(ParamId id) const;
  // How many ranks' rows are summed within a host before the sum is encoded. With 1 each rank
  // encodes its own, and with 0 the rounds are exact.
  int SummedBeforeCoding(ParamId id) const;
  // How many rounds the shard fills. Small ones share a round, and so its latency.
  double Rounds(ParamId id) const;
  const Machine::Links& LinksOf(ParamId id) const { return links_[layout_[id].domain]; }

  const EngineOptions& options_;
  const Machine& machine_;
  const Layout& layout_;
  const Sizes& sizes_;
  const int passes_;
  std::vector<Machine::Links> links_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNER_COSTS_H_
