#ifndef SHARDLINE_ZERO_PLANNER_SIMULATOR_H_
#define SHARDLINE_ZERO_PLANNER_SIMULATOR_H_

#include <array>
#include <vector>

#include "zero/layout/layout.h"
#include "zero/layout/placement.h"
#include "zero/layout/plan.pb.h"
#include "zero/planner/costs.h"

namespace shardline {

// Plays one step of the request's trace on a clock, and returns the forecast's times and traffic.
// Computation, the shard groups' link, the secondary group's, the replicas' and the way to the
// other tiers each do one thing at a time. Without `with_timeline` it takes the time of three
// passes at most.
Forecast Simulate(const PlanRequest& request, const Layout& layout, const Costs& costs,
                  const Placement& placement, bool with_timeline);

// The units that the trace's forward and backward pass turn to, one after the other, without the
// root.
std::array<std::vector<int>, 2> UnitOrders(const Trace& trace, const Layout& layout);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNER_SIMULATOR_H_
