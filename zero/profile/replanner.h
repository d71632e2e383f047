#ifndef SHARDLINE_ZERO_PROFILE_REPLANNER_H_
#define SHARDLINE_ZERO_PROFILE_REPLANNER_H_

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "zero/layout/placement.h"
#include "zero/layout/plan.pb.h"
#include "zero/profile/probe.h"
#include "zero/profile/tracer.h"
#include "zero/state/context.h"

namespace shardline {

// Decides when a running engine needs a new plan, and gets all ranks the same one.
//
// The first two steps are profiled, and each is followed by a plan: the first shows what memory is
// needed, and the second how long things take once they are warm. Later plans come when a pass
// holds more activations than the last plan left room for.
class Replanner {
 public:
  // What a rank has seen in a step.
  struct Report {
    int64_t atypical;
    int64_t untraced;
    int64_t activation_bytes;
    int64_t movable_bytes;
    int64_t held_bytes;
  };

  Replanner(const Context& context, Tracer& tracer);

  // What is safe before anything is known.
  static Placement FirstPlacement(const Context& context);

  // Forgets the trace, and profiles again.
  void Restart();
  // Says that this step's time and memory include something rare, such as compiling.
  void MarkAtypicalStep() { atypical_ = true; }

  // Of the present step. It stays the same until IsDue.
  Report OwnReport();
  // Collective while it profiles, after each step. Takes every rank's report, and returns whether
  // Decide must follow.
  absl::StatusOr<bool> IsDue(std::span<const Report> all);
  // Collective, and needs idle streams.
  absl::StatusOr<Placement> Decide(const TierSamples& samples);

  // Of the last plan.
  const std::optional<Forecast>& forecast() const { return forecast_; }
  const Machine& machine() const { return request_.machine(); }
  // Whether no further plan is foreseen.
  bool settled() const { return !tracer_.profiling(); }

 private:
  absl::Status ShareTrace(const Trace& own);

  const Context& context_;
  Tracer& tracer_;
  PlanRequest request_;
  std::optional<Forecast> forecast_;
  std::optional<Report> report_;
  Trace own_trace_;
  int profiled_steps_ = 0;
  bool atypical_ = false;
  // At the start of a backward pass, as far as the plan knows.
  int64_t held_bytes_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PROFILE_REPLANNER_H_
