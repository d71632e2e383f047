#ifndef SHARDLINE_ZERO_PLANNER_PLANNER_H_
#define SHARDLINE_ZERO_PLANNER_PLANNER_H_

#include "absl/status/statusor.h"
#include "zero/layout/plan.pb.h"
#include "zero/layout/sizes.h"

// Pure functions, whose time grows with the trace and the parameters but not with the ranks.

namespace shardline {

// The fastest plan that it finds within the limits, at the request's stage and tiers. It leaves the
// plan's orders empty.
absl::StatusOr<Forecast> MakePlan(const PlanRequest& request);
// The same for an engine that has its sizes.
absl::StatusOr<Forecast> MakePlan(const PlanRequest& request, const Sizes& sizes);

// Also chooses the stage and the tiers. Those of the request are the farthest that it may use. With
// an empty trace it assumes that weights are used in their order, and tries to leave a quarter of
// the device's memory to activations.
absl::StatusOr<Forecast> ChooseStage(PlanRequest request);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNER_PLANNER_H_
