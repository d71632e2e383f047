#include "zero/engine.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"

namespace shardline {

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
    // The host may be far ahead of its GPU and of the other ranks. The watchdog bounds the wait.
    for (Stream* stream : {&context.gather, &context.reduce, &context.copy, &context.compute}) {
      stream->Synchronize().IgnoreError();
    }
  } else {
    Abandon();
  }
  // A stream that has failed no longer waits for the others, so those may still be at work.
  context.tiers.Synchronize();
}

void Engine::Abandon() {
  constexpr absl::Duration kGracePeriod = absl::Seconds(2);
  const Context& context = parts_->context;
  if (parts_->optimizer != nullptr) parts_->optimizer->Cancel();
  const std::vector<EventPtr> ends = {context.gather.Record(), context.reduce.Record(),
                                      context.copy.Record(), context.compute.Record()};
  if (!Poll([&] { return std::ranges::all_of(ends, &Event::Reached); }, kGracePeriod)) {
    context.group.gather->Abort();
    context.group.reduce->Abort();
  }
  for (const EventPtr& end : ends) end->Synchronize().IgnoreError();
}

absl::Status Engine::FinishUpdate() {
  return parts_->context.compute.status().ok() ? parts_->AwaitUpdate() : absl::OkStatus();
}

absl::Status Engine::StopTraining() {
  const absl::Status unseen = FinishUpdate();
  Quiesce();
  parts_->activations.reset();
  parts_->optimizer.reset();
  parts_->scheduler.reset();
  parts_->tiers.CloseState();
  planning_.Stop();
  return unseen;
}

void Engine::BeginForward() {
  const Tracer::Call call(parts_->tracer, "begin forward");
  parts_->weights->sharded().Rewind();
  parts_->learner.BeginForward();
  parts_->tracer.BeginForward();
}

absl::Status Engine::BeginBackward(bool last) {
  const Tracer::Call call(parts_->tracer, "begin backward");
  SHARDLINE_RETURN_IF_ERROR(parts_->CheckTraining());
  if (!parts_->scheduler->in_pass()) parts_->tracer.BeginBackward();
  // Not at creation, when the caller's own copy of the model still takes up memory.
  if (!std::exchange(has_trained_, true)) SHARDLINE_RETURN_IF_ERROR(planning_.ApplyOrders());
  return parts_->scheduler->BeginPass(last);
}

absl::Status Engine::Reduce(ParamId id, const Buffer& gradient) {
  SHARDLINE_RETURN_IF_ERROR(parts_->CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(parts_->CheckSize(id, gradient, std::nullopt));
  if (!parts_->scheduler->in_pass()) {
    return absl::FailedPreconditionError("no backward pass is under way");
  }
  const Tracer::Call call(parts_->tracer, "reduce");
  parts_->learner.RecordGradient(id);
  parts_->tracer.Record(Trace::Event::GRADIENT, id);
  return parts_->scheduler->Add(id, parts_->device->Adopt(gradient));
}

absl::Status Engine::EndBackward() { return parts_->EndBackward(); }

// 1. Wait for a save in the background, which reads the shards that are about to change.
// 2. Reduce the gradients that any rank still has. All ranks then know which parameters have one.
// 3. Compare the ranks' writes and optimizer settings. Each rank updates only its own shards, so a
//    difference would go unnoticed and give a weight that no rank meant.
// 4. Revise the orders of gathers and rounds, now that no round is under way.
// 5. Update, as Optimizer::Step describes, and start a new window.
// 6. Let the planner review the step, and move shards if it has a new placement.
absl::StatusOr<StepState> Engine::Step(std::span<const ParamGroup> groups) {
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
  const Tracer::Call call(parts_->tracer, "update");
  SHARDLINE_RETURN_IF_ERROR(checkpoints_.FinishSave());
  SHARDLINE_RETURN_IF_ERROR(parts_->FlushGradients());
  RoundScheduler& scheduler = *parts_->scheduler;
  SHARDLINE_RETURN_IF_ERROR(parts_->weights->CheckWrites());
  SHARDLINE_RETURN_IF_ERROR(parts_->optimizer->CheckAgreement(groups));
  SHARDLINE_ASSIGN_OR_RETURN(
      const bool revised,
      parts_->learner.Revise(*parts_->group.control, scheduler.had_extra_rounds()));
  if (revised) SHARDLINE_RETURN_IF_ERROR(planning_.ApplyOrders());
  scheduler.LearnPace();
  SHARDLINE_ASSIGN_OR_RETURN(
      const StepState state,
      parts_->optimizer->Step(groups, scheduler.present(), scheduler.shards(), *parts_->weights,
                              ToIds(parts_->learner.plan().gather_order())));
  scheduler.Clear();
  SHARDLINE_RETURN_IF_ERROR(planning_.ReviewStep());
  return state;
}

absl::Status Engine::DiscardGradients() {
  SHARDLINE_RETURN_IF_ERROR(EndBackward());
  parts_->scheduler->Clear();
  return absl::OkStatus();
}

}  // namespace shardline
