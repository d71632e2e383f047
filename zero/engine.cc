#include "zero/engine.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "core/base/status_macros.h"
#include "core/base/wait_hook.h"

namespace shardline {
namespace {

// What the ranks compare before an update. It has a fixed size, so details follow only if needed.
struct StepReport {
  uint64_t objects;
  uint64_t callers_digest;
  uint64_t writes;
  uint64_t groups;
  Replanner::Report plan;
};

// Returns the first rank whose `field` is not rank 0's, or 0 if all agree.
int FirstDiffering(const std::vector<StepReport>& all, uint64_t StepReport::* field) {
  const auto differs = [&](const StepReport& report) {
    return report.*field != all.front().*field;
  };
  const auto found = std::ranges::find_if(all, differs);
  return found == all.end() ? 0 : static_cast<int>(found - all.begin());
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(EngineOptions options,
                                                       std::unique_ptr<Device> device, Group group,
                                                       OffloadResources resources) {
  SHARDLINE_ASSIGN_OR_RETURN(
      auto parts, EngineParts::Create(std::move(options), std::move(device), std::move(group),
                                      std::move(resources)));
  // The engine comes first, so that its destructor ends the work that a failed Allocate has queued.
  auto engine = absl::WrapUnique(new Engine(std::move(parts)));
  SHARDLINE_RETURN_IF_ERROR(engine->parts_->Allocate());
  return engine;
}

Engine::~Engine() { Quiesce(); }

void Engine::Quiesce() {
  const Context& context = parts_->context;
  parts_->AwaitSave();
  parts_->AwaitUpdate().IgnoreError();
  if (context.group.one_order) {
    // The host may be far ahead of its GPU and of the other ranks. The watchdog ends a wait for
    // the group's own work, and names the cause. This deadline is for the caller's other work.
    AbortAfter(2 * context.group.timeout);
  } else {
    Abandon();
  }
  // A stream that has failed no longer waits for the others, so those may still be at work.
  context.tiers.Synchronize();
}

void Engine::Abandon() {
  if (parts_->optimizer != nullptr) parts_->optimizer->Cancel();
  AbortAfter(absl::Seconds(2));
}

void Engine::AbortAfter(absl::Duration grace) {
  const Context& context = parts_->context;
  const std::vector<EventPtr> ends = {context.gather.Record(), context.reduce.Record(),
                                      context.copy.Record(), context.replicate.Record(),
                                      context.compute.Record()};
  const auto ended = [&] {
    if (!context.device.is_host() && !context.compute.status().ok()) return true;
    return std::ranges::all_of(ends, &Event::Reached);
  };
  const auto abort = [&](const absl::Status& /*cause*/ = absl::OkStatus()) {
    context.group.gather->Abort();
    context.group.reduce->Abort();
  };
  if (!WaitHook::AwaitGpu(ended, grace, abort)) abort();
  for (const EventPtr& end : ends) end->Synchronize().IgnoreError();
}

absl::Status Engine::FinishUpdate() {
  return parts_->context.compute.status().ok() ? parts_->AwaitUpdate() : absl::OkStatus();
}

absl::Status Engine::StopTraining() {
  const absl::Status unseen = FinishUpdate();
  Quiesce();
  parts_->AbandonGathers();
  parts_->activations.reset();
  parts_->optimizer.reset();
  parts_->scheduler.reset();
  parts_->tiers.CloseState();
  planning_.Stop();
  return unseen;
}

absl::Status Engine::BeginForward() {
  const Tracer::Call call(parts_->tracer, "begin forward");
  parts_->tracer.BeginForward();
  return parts_->BeginGathers(Phase::kForward);
}

absl::Status Engine::BeginBackward(bool last) {
  const Tracer::Call call(parts_->tracer, "begin backward");
  SHARDLINE_RETURN_IF_ERROR(parts_->CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(parts_->scheduler->shards().Unpark());
  parts_->tracer.Sample();  // The forward pass's peak, which is not what it leaves allocated.
  if (!parts_->scheduler->in_pass()) parts_->tracer.BeginBackward();
  // Not at creation, when the caller's own copy of the model still takes up memory.
  if (!std::exchange(has_trained_, true)) SHARDLINE_RETURN_IF_ERROR(planning_.ApplyOrders());
  SHARDLINE_RETURN_IF_ERROR(
      parts_->scheduler->BeginPass(last, parts_->optimizer->step_state().steps));
  return parts_->BeginGathers(Phase::kBackward);
}

absl::Status Engine::Reduce(ParamId id, const Buffer& gradient) {
  SHARDLINE_RETURN_IF_ERROR(parts_->CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(parts_->CheckSize(id, gradient, std::nullopt));
  if (!parts_->scheduler->in_pass()) {
    return absl::FailedPreconditionError("no backward pass is under way");
  }
  const Tracer::Call call(parts_->tracer, "reduce");
  const Ranges::Range range = parts_->ranges.OfCall("take_gradient");
  parts_->learner.RecordGradient(id);
  parts_->tracer.Record(Trace::Event::GRADIENT, id);
  return parts_->scheduler->Add(id, parts_->device->Adopt(gradient));
}

absl::Status Engine::EndBackward() { return parts_->EndBackward(); }

absl::Status Engine::CheckGroups(std::span<const ParamGroup> groups) const {
  SHARDLINE_RETURN_IF_ERROR(parts_->CheckWholeWeights());
  ParamSet listed(layout().size());
  for (const ParamGroup& group : groups) {
    SHARDLINE_RETURN_IF_ERROR(weights_.CheckReleased(group.params));
    for (const ParamId id : group.params) {
      if (listed.Has(id)) {
        return absl::InvalidArgumentError(
            absl::StrCat("'", layout()[id].name, "' is in the parameter groups twice"));
      }
      listed.Add(id);
    }
  }
  if (const std::optional<ParamId> open = parts_->weights->AnyOpenWrite()) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot update '", layout()[*open].name, "' inside GatheredParameters"));
  }
  return absl::OkStatus();
}

absl::StatusOr<StepState> Engine::Step(std::span<const ParamGroup> groups) {
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<StepState> state, StepIfAgreed(groups, false, 0));
  if (state.has_value()) return *state;
  return absl::FailedPreconditionError("the ranks are in different kinds of step");
}

// 1. Wait for a save in the background, which reads the shards that are about to change.
// 2. Reduce the gradients that any rank still has. All ranks then know which parameters have one.
// 3. Decide on the step, and compare the ranks' writes and optimizer settings. A rank updates
//    only its own shards, so a difference would silently give a weight that no rank meant. Only
//    then do the parts of the model add up their norms, since each may have needed several tries.
// 4. Revise the order of the rounds, now that none is under way.
// 5. Update, as Optimizer::Apply describes, and start a new window.
// 6. Let the planner review the step, and move shards if it has a new placement.
absl::StatusOr<std::optional<StepState>> Engine::StepIfAgreed(std::span<const ParamGroup> groups,
                                                              bool objects, uint64_t digest,
                                                              bool keep) {
  SHARDLINE_RETURN_IF_ERROR(CheckGroups(groups));
  const Tracer::Call call(parts_->tracer, "update");
  SHARDLINE_RETURN_IF_ERROR(checkpoints_.FinishSave());
  SHARDLINE_RETURN_IF_ERROR(parts_->FlushGradients());
  SHARDLINE_RETURN_IF_ERROR(parts_->EndGathers());
  SHARDLINE_RETURN_IF_ERROR(parts_->Unpark());
  RoundScheduler& scheduler = *parts_->scheduler;
  Channel& control = *parts_->group.control;

  const StepReport own = {objects ? 1U : 0U, digest, parts_->weights->DigestOfWrites(),
                          Optimizer::DigestOf(groups), planning_.OwnReport()};
  SHARDLINE_ASSIGN_OR_RETURN(
      const Optimizer::Decision decision,
      parts_->optimizer->Decide(scheduler.shards(), std::bit_cast<Optimizer::Report>(own)));
  std::vector<StepReport> all;
  std::vector<Replanner::Report> plans;
  plans.reserve(decision.reports.size());
  for (const Optimizer::Report& words : decision.reports) {
    plans.push_back(all.emplace_back(std::bit_cast<StepReport>(words)).plan);
  }
  if (objects || FirstDiffering(all, &StepReport::objects) != 0 ||
      FirstDiffering(all, &StepReport::callers_digest) != 0) {
    return std::nullopt;
  }
  if (FirstDiffering(all, &StepReport::writes) != 0) {
    SHARDLINE_RETURN_IF_ERROR(parts_->weights->CheckWrites());
  }
  if (const int rank = FirstDiffering(all, &StepReport::groups); rank != 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the learning rate, another optimizer setting or the parameter groups of rank ",
        control.job_rank(rank), " differ from those of rank ", control.job_rank(0)));
  }

  SHARDLINE_ASSIGN_OR_RETURN(const StepState state,
                             parts_->optimizer->DecideWithOtherParts("the update of all parts"));

  SHARDLINE_ASSIGN_OR_RETURN(const bool revised,
                             parts_->learner.Revise(control, scheduler.had_extra_rounds()));
  if (revised) SHARDLINE_RETURN_IF_ERROR(planning_.ApplyOrders());
  SHARDLINE_RETURN_IF_ERROR(parts_->optimizer->Apply(groups, scheduler.present(),
                                                     scheduler.shards(), *parts_->weights,
                                                     planning_.GatherOrder(/*with_root=*/true)));
  keep ? scheduler.BeginWindow() : scheduler.Clear();
  scheduler.shards().coder().EndStep();
  SHARDLINE_RETURN_IF_ERROR(planning_.ReviewStep(plans));
  return state;
}

absl::Status Engine::DiscardGradients() {
  if (parts_->scheduler == nullptr || parts_->scheduler->in_pass()) {
    SHARDLINE_RETURN_IF_ERROR(EndBackward());
  }
  parts_->scheduler->Clear();
  return absl::OkStatus();
}

}  // namespace shardline
