#include "zero/profile/replanner.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "comm/collective/exchange.h"
#include "comm/health/lockstep.h"
#include "core/base/fingerprint.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/planner/planner.h"

namespace shardline {
namespace {

constexpr int kProfiledSteps = 2;
constexpr int kMostProfiledSteps = 8;

}  // namespace

Replanner::Replanner(const Context& context, Tracer& tracer) : context_(context), tracer_(tracer) {
  *request_.mutable_options() = context.options;
  request_.set_world_size(context.layout.world_size());
  Restart();
}

Placement Replanner::FirstPlacement(const Context& context) {
  const EngineOptions& options = context.options;
  if (!options.has_planner()) return {context.layout, context.sizes.prefetch};
  if (!options.planner().prefetches()) return {context.layout, Placement::kNoPrefetch};
  const bool tight = options.memory_budget().has_device() || options.memory_budget().has_host();
  return {context.layout, tight ? Placement::kNoPrefetch : context.sizes.prefetch};
}

void Replanner::Restart() {
  tracer_.SetProfiling(true);
  forecast_.reset();
  report_.reset();
  profiled_steps_ = 0;
}

Replanner::Report Replanner::OwnReport() {
  if (!report_.has_value()) {
    own_trace_ = tracer_.TakeTrace().value_or(Trace());
    report_ = {std::exchange(atypical_, false) ? 1 : 0, own_trace_.events().empty() ? 1 : 0,
               own_trace_.activation_bytes(), tracer_.TakeMovableBytes(), tracer_.TakeHeldBytes()};
  }
  return *report_;
}

absl::Status Replanner::ShareTrace(const Trace& own) {
  Lockstep ranks(context_.group.control.get(), "the trace");
  SHARDLINE_ASSIGN_OR_RETURN(const std::string bytes, ranks.Broadcast(own.SerializeAsString()));
  if (request_.mutable_trace()->ParseFromString(bytes)) return absl::OkStatus();
  return absl::InternalError("the first rank's trace cannot be read");
}

absl::StatusOr<bool> Replanner::IsDue(std::span<const Report> all) {
  report_.reset();
  Report most = {};
  for (const auto field : {&Report::atypical, &Report::untraced, &Report::activation_bytes,
                           &Report::movable_bytes, &Report::held_bytes}) {
    most.*field = std::ranges::max(all, {}, field).*field;
  }
  Trace& trace = *request_.mutable_trace();
  if (tracer_.profiling()) {
    ++profiled_steps_;
    const bool usable = most.untraced == 0;
    const int wanted = usable && most.atypical == 0 ? kProfiledSteps : kMostProfiledSteps;
    tracer_.SetProfiling(profiled_steps_ < wanted);
    if (!usable) return false;
    SHARDLINE_RETURN_IF_ERROR(ShareTrace(own_trace_));
    trace.set_activation_bytes(most.activation_bytes);
    trace.set_movable_bytes(most.movable_bytes);
    held_bytes_ = most.held_bytes;
    return true;
  }

  if (!forecast_.has_value() || most.atypical != 0) return false;
  const int64_t quota = forecast_->plan().offloaded_activation_bytes();
  const int64_t resident = std::max<int64_t>(most.movable_bytes - quota, 0);
  const int64_t growth = std::max<int64_t>(most.held_bytes - resident - held_bytes_, 0);
  const int64_t movable = std::max(most.movable_bytes, trace.movable_bytes());
  const int64_t planned = held_bytes_ + trace.movable_bytes() - quota;
  if (growth + movable - trace.movable_bytes() < planned / 10 + kMiB) return false;
  trace.set_movable_bytes(movable);
  trace.set_activation_bytes(trace.activation_bytes() + growth);
  held_bytes_ += growth;
  return true;
}

absl::StatusOr<Placement> Replanner::Decide(const TierSamples& samples) {
  if (!request_.has_machine()) {
    SHARDLINE_ASSIGN_OR_RETURN(*request_.mutable_machine(), MeasureMachine(context_, samples));
    // It may differ between the ranks, whose plans must not.
    const int own = context_.options.ranks_on_host();
    SHARDLINE_ASSIGN_OR_RETURN(
        const std::vector<int> all,
        Exchange<int>(*context_.group.control, "the ranks on a host", {&own, 1}));
    request_.mutable_options()->set_ranks_on_host(std::ranges::min(all));
  }
  SHARDLINE_ASSIGN_OR_RETURN(Forecast forecast, MakePlan(request_, context_.sizes));
  const std::string bytes = forecast.plan().SerializeAsString();
  Channel& control = *context_.group.control;
  SHARDLINE_ASSIGN_OR_RETURN(const int differing,
                             FirstDifferingRank(control, "the comparison of placements",
                                                Fingerprint(std::as_bytes(std::span(bytes)))));
  if (differing != 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        "rank ", control.job_rank(differing), " has made another plan than rank ",
        control.job_rank(0), ". Give all ranks the same budget and the same release of Shardline"));
  }
  Placement placement(context_.layout, forecast.plan());
  // A trace measures the activations that cannot be offloaded.
  if (!settled()) placement.offloaded_activations = INT64_MAX;
  forecast_ = std::move(forecast);
  return placement;
}

}  // namespace shardline
