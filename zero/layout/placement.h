#ifndef SHARDLINE_ZERO_LAYOUT_PLACEMENT_H_
#define SHARDLINE_ZERO_LAYOUT_PLACEMENT_H_

#include <cstdint>

#include "zero/layout/layout.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/param_id.h"
#include "zero/layout/plan.pb.h"

namespace shardline {

// How memory is spent on speed: the planner's part of a Plan, by parameter.
struct Placement {
  static constexpr int64_t kNoPrefetch = -1;

  // Spends nothing but the prefetch window. All that can be offloaded is.
  Placement(const Layout& layout, int64_t prefetch);
  Placement(const Layout& layout, const Plan& plan);

  // Adds the placement to `plan`, which must not have one yet.
  void WriteTo(const Layout& layout, Plan& plan) const;

  // Whether the unit stays whole from its first gather until the update. Besides those that the
  // planner chooses, the root does, and so does a model that the prefetch would hold anyway.
  bool Keeps(const Layout& layout, const Unit& unit) const {
    return unit.root || kept.Has(unit.params.front()) || prefetch >= layout.sharded_numel();
  }

  // How far ahead weights are gathered, in elements, as GatherSlots reads it.
  int64_t prefetch;
  // The weights of the units that the planner keeps.
  ParamSet kept;
  // Gradients that are added up on each rank, and reduced only in a window's last pass.
  ParamSet deferred;
  // Where shards are. The layout's tier keeps room for those that are elsewhere.
  PerParam<Tier> state;
  PerParam<Tier> weights;
  // This much of what a forward pass saves is offloaded, from its start on.
  int64_t offloaded_activations = INT64_MAX;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_PLACEMENT_H_
