#ifndef SHARDLINE_ZERO_PLANNER_SIMULATOR_H_
#define SHARDLINE_ZERO_PLANNER_SIMULATOR_H_

#include "zero/layout/layout.h"
#include "zero/layout/placement.h"
#include "zero/layout/plan.pb.h"
#include "zero/planner/costs.h"

namespace shardline {

// Plays one step of the request's trace on a clock, and returns the forecast's times and traffic.
// Computation, the link to the other ranks and the way to the other tiers each do one thing at a
// time. Without `with_timeline` it takes the time of three passes at most.
Forecast Simulate(const PlanRequest& request, const Layout& layout, const Costs& costs,
                  const Placement& placement, bool with_timeline);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNER_SIMULATOR_H_
