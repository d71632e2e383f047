#ifndef SHARDLINE_ZERO_PLANNING_H_
#define SHARDLINE_ZERO_PLANNING_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "zero/engine_parts.h"
#include "zero/memory/footprint.h"
#include "zero/profile/replanner.h"
#include "zero/weight_access.h"

namespace shardline {

// The facet of an Engine that keeps its plan, puts each new one into effect, and reports where
// memory and time go. A plan has the orders of gathers and rounds, which every engine learns, and a
// Placement, which a Replanner revises if EngineOptions.planner is set.
class Planning {
 public:
  // The most that each has taken at once.
  struct Peaks {
    int64_t gathered_bytes;
    int64_t waiting_gradient_bytes;
  };

  Planning(EngineParts& parts, WeightAccess& weights);

  // Collective, between accumulation windows, with no weight held. Goes back to the first
  // placement, and profiles again. Fails without a planner.
  absl::Status Replan();
  // Says that this step's time and memory include something rare, such as compiling, and must not
  // be the last that a plan is made from.
  void MarkAtypicalStep();
  // Collective, with no weight held. Drops all gathered weights, and frees the memory of those that
  // the plan keeps. The next step takes it again.
  absl::Status DropGathered();
  // Brings this rank's shard of an offloaded weight to the device, or back to its tier, until the
  // next plan. Waits for the copy. It is an error to send away a weight that is not offloaded.
  absl::Status MoveWeight(ParamId id, bool to_device);

  // The orders and the placement that are in effect.
  Plan plan() const;
  // Whether steps are being profiled for a plan.
  bool profiling() const { return replanner_ != nullptr && !replanner_->settled(); }
  // Whether profiling has ended with a plan that needs more memory than its limits allow.
  bool exceeds_limits() const;
  // What the engine holds now, with the disk space that it has reserved.
  Footprint CurrentFootprint() const;
  // What it will hold in training by the present plan, without activations.
  Footprint PlannedFootprint() const;
  // The host memory that the budget leaves beyond the peak so far and, on a CPU, the forecast.
  int64_t SpareHostBytes() const;
  Peaks peaks() const;

  // Null without EngineOptions.planner, and after Engine::StopTraining.
  const Replanner* replanner() const { return replanner_.get(); }
  const Ledger& ledger() const { return parts_.ledger; }
  Tracer& tracer() { return parts_.tracer; }
  TimelineRecorder& timeline() { return *parts_.timeline; }
  Ranges& ranges() { return parts_.ranges; }

 private:
  friend class Engine;

  // Between windows. Hands the learned order to the rounds.
  absl::Status ApplyOrders();
  // As in Plan.
  std::vector<ParamId> GatherOrder(bool with_root) const;
  // For ReviewStep, which takes that of every rank.
  Replanner::Report OwnReport();
  // Collective, after each step. Applies a new placement if one is due.
  absl::Status ReviewStep(std::span<const Replanner::Report> all);
  // Ends the planning, and frees the weights that the plan keeps.
  void Stop();

  absl::Status AwaitIdle();
  absl::Status ApplyPlacement(Placement placement);
  absl::Status MoveShards(const Placement& placement);
  Footprint Predict(const Placement& placement) const;

  EngineParts& parts_;
  WeightAccess& weights_;
  const Layout& layout_ = parts_.layout;
  Placement placement_;
  bool dropped_kept_ = false;
  std::unique_ptr<Replanner> replanner_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNING_H_
