#include "zero/engine.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "comm/collective/exchange.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

constexpr absl::Duration kGracePeriod = absl::Seconds(2);

absl::Status Validate(const EngineOptions& options, const Group& group) {
  const auto invalid = [](const auto&... text) {
    return absl::InvalidArgumentError(absl::StrCat(text...));
  };
  if (options.stage() < 0 || options.stage() > 3) return invalid("stage must be 0, 1, 2 or 3");
  if (options.reduce_bucket_size() <= 0) return invalid("reduce_bucket_size must be positive");
  if (options.prefetch_size() < 0) return invalid("prefetch_size is negative");
  const LossScaleOptions& scale = options.loss_scale();
  if (scale.dynamic() && (scale.window() <= 0 || scale.minimum() <= 0)) {
    return invalid("a dynamic loss scale needs a positive window and minimum");
  }
  if (options.share_memory() && group.shared_memory == nullptr) {
    return invalid("share_memory needs a group with shared memory");
  }
  if (options.offload_state().tier() != Tier::DEVICE && options.stage() == 0) {
    return invalid("offload_state needs stage 1, 2 or 3");
  }
  if (options.offload_weights().tier() != Tier::DEVICE && options.stage() != 3) {
    return invalid("offload_weights needs stage 3");
  }
  for (const OffloadOptions* offload : {&options.offload_state(), &options.offload_weights(),
                                        &options.planner().offload_activations()}) {
    if (offload->tier() == Tier::DISK && offload->directory().empty()) {
      return invalid("offload to disk needs a directory");
    }
  }
  if (options.reproducible() &&
      (options.reduction() != EngineOptions::ORDERED ||
       (options.predivide_factor() != 0 && options.predivide_factor() != 1))) {
    return invalid("reproducible needs the ORDERED reduction, and no predivide_factor");
  }
  if (options.has_communication_type() && options.reduction() != EngineOptions::ORDERED) {
    return invalid("communication_type needs the ORDERED reduction");
  }
  if (options.moments() < 0 || options.moments() > 2) return invalid("moments must be 0, 1 or 2");
  if (options.chunk_bytes() < 0 || std::popcount<uint64_t>(options.chunk_bytes()) > 1) {
    return invalid("chunk_bytes must be a power of two");
  }
  for (const ParamSpec& param : options.params()) {
    if (param.numel() <= 0) return invalid("'", param.name(), "' has no elements");
  }
  return absl::OkStatus();
}

}  // namespace

Engine::Engine(EngineOptions options, std::unique_ptr<Device> device, Group group, Layout layout,
               Budget budget, Sizes sizes, Streams streams, OffloadResources resources)
    : options_(std::move(options)),
      device_(std::move(device)),
      group_(std::move(group)),
      layout_(std::move(layout)),
      sizes_(sizes),
      streams_(std::move(streams)),
      ledger_(layout_, *device_, std::move(budget)),
      tiers_(*device_, ledger_, sizes_, std::move(resources)),
      context_{.options = options_,
               .layout = layout_,
               .sizes = sizes_,
               .device = *device_,
               .ledger = ledger_,
               .tiers = tiers_,
               .kernels = device_->kernels(),
               .group = group_,
               .compute = device_->compute_stream(),
               .gather = streams_.gather ? *streams_.gather : device_->compute_stream(),
               .reduce = streams_.reduce ? *streams_.reduce : device_->compute_stream(),
               .copy = *streams_.copy},
      tracer_(context_, *timeline_),
      placement_(Replanner::FirstPlacement(context_)),
      learner_(layout_, Sizes::kPoolBuckets * sizes_.bucket_bytes(layout_)),
      holds_(layout_.size()) {
  group_.gather = Recorded(std::move(group_.gather), "gather", timeline_);
  group_.reduce = Recorded(std::move(group_.reduce), "reduce", timeline_);
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(EngineOptions options,
                                                       std::unique_ptr<Device> device, Group group,
                                                       OffloadResources resources) {
  SHARDLINE_RETURN_IF_ERROR(Validate(options, group));
  for (OffloadOptions* offload :
       {options.mutable_offload_state(), options.mutable_offload_weights()}) {
    if (offload->tier() == Tier::HOST && device->is_host()) offload->set_tier(Tier::DEVICE);
  }
  if (options.has_planner())
    options.mutable_planner()->set_fixed_arena(group.symmetric_memory != nullptr);
  Layout layout(options, group.control->rank(), group.control->size());
  SHARDLINE_ASSIGN_OR_RETURN(Budget budget,
                             AgreeOnBudget(options, layout, *device, *group.control));
  SHARDLINE_ASSIGN_OR_RETURN(const Sizes sizes,
                             FitSizes(options, layout, device->is_host(), budget));
  Streams streams;
  SHARDLINE_ASSIGN_OR_RETURN(streams.copy, device->CreateStream());
  if (!layout.alone() || layout.gathers()) {
    SHARDLINE_ASSIGN_OR_RETURN(streams.gather, device->CreateStream());
  }
  if (!layout.alone()) {
    SHARDLINE_ASSIGN_OR_RETURN(streams.reduce, device->CreateStream());
  }
  auto engine = absl::WrapUnique(new Engine(std::move(options), std::move(device), std::move(group),
                                            std::move(layout), std::move(budget), sizes,
                                            std::move(streams), std::move(resources)));
  SHARDLINE_RETURN_IF_ERROR(engine->Allocate());
  return engine;
}

absl::Status Engine::Allocate() {
  SHARDLINE_RETURN_IF_ERROR(tiers_.Open(options_, layout_, group_));
  SHARDLINE_ASSIGN_OR_RETURN(weights_, Weights::Create(context_));
  SHARDLINE_RETURN_IF_ERROR(ArrangeWeights(placement_));
  SHARDLINE_ASSIGN_OR_RETURN(optimizer_, Optimizer::Create(context_));
  SHARDLINE_ASSIGN_OR_RETURN(auto shards, GradientShards::Create(context_));
  round_scheduler_ = std::make_unique<RoundScheduler>(context_, std::move(shards));
  SHARDLINE_ASSIGN_OR_RETURN(activations_, Activations::Create(context_));
  if (options_.has_planner()) replanner_ = std::make_unique<Replanner>(context_, tracer_);
  return absl::OkStatus();
}

Engine::~Engine() { Quiesce(); }

void Engine::Quiesce() {
  AwaitSave();
  FinishUpdate().IgnoreError();
  if (group_.one_order) {
    // The host may be far ahead of its GPU and of the other ranks. The watchdog bounds the wait.
    for (Stream* stream : {&context_.gather, &context_.reduce, &context_.copy, &context_.compute}) {
      stream->Synchronize().IgnoreError();
    }
  } else {
    Abandon();
  }
  // A stream that has failed no longer waits for the others, so those may still be at work.
  tiers_.Synchronize();
}

void Engine::Abandon() {
  if (optimizer_ != nullptr) optimizer_->Cancel();
  const std::vector<EventPtr> ends = {context_.gather.Record(), context_.reduce.Record(),
                                      context_.copy.Record(), context_.compute.Record()};
  if (!Poll([&] { return std::ranges::all_of(ends, &Event::Reached); }, kGracePeriod)) {
    group_.gather->Abort();
    group_.reduce->Abort();
  }
  for (const EventPtr& end : ends) end->Synchronize().IgnoreError();
}

absl::Status Engine::StopTraining() {
  const absl::Status unseen = context_.compute.status().ok() ? FinishUpdate() : absl::OkStatus();
  Quiesce();
  replanner_.reset();
  tracer_.SetProfiling(false);
  activations_.reset();
  optimizer_.reset();
  round_scheduler_.reset();
  tiers_.CloseState();
  if (!placement_.kept.empty()) DropGathered().IgnoreError();  // Held weights keep their memory.
  return unseen;
}

Engine::Peaks Engine::peaks() const {
  return {weights_->sharded().peak_gathered_bytes(),
          round_scheduler_ == nullptr ? 0 : round_scheduler_->peak_waiting_bytes()};
}

absl::Status Engine::CheckId(ParamId id) const {
  if (static_cast<size_t>(id) < layout_.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("there is no parameter ", static_cast<int>(id)));
}

absl::Status Engine::CheckHeld(ParamId id, bool held) const {
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  if ((holds_[id] > 0) == held) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("'", layout_[id].name, held ? "' is not gathered" : "' is not released"));
}

absl::Status Engine::CheckSize(ParamId id, const Buffer& buffer, std::optional<DType> dtype) const {
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  const int64_t bytes = layout_[id].numel * SizeOf(dtype.value_or(layout_[id].dtype));
  if (buffer.size() == bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("'", layout_[id].name, "' needs ", bytes, " bytes, not ", buffer.size()));
}

absl::Status Engine::CheckTraining() {
  if (round_scheduler_ == nullptr)
    return absl::FailedPreconditionError("the engine has been destroyed");
  SHARDLINE_RETURN_IF_ERROR(FinishUpdate());
  return context_.reduce.status();
}

absl::Status Engine::FinishUpdate() {
  return optimizer_ == nullptr ? absl::OkStatus() : optimizer_->Finish();
}

absl::Status Engine::RunOnGatherStream(Collective collective) {
  context_.gather.WaitFor(context_.compute);
  group_.gather->Launch(context_.gather, std::move(collective));
  context_.compute.WaitFor(context_.gather);
  return context_.compute.status();
}

absl::Status Engine::Broadcast(const Buffer& buffer, int root, const std::string& label) {
  if (root < 0 || root >= layout_.world_size()) {
    return absl::InvalidArgumentError(absl::StrCat("there is no rank ", root));
  }
  if (layout_.world_size() == 1) return absl::OkStatus();
  return RunOnGatherStream({.kind = Collective::Kind::kBroadcast,
                            .label = label,
                            .receive = buffer.data(),
                            .bytes = buffer.size(),
                            .root = root});
}

absl::StatusOr<std::vector<int64_t>> Engine::ExchangeValues(const std::vector<int64_t>& own,
                                                            const std::string& label) {
  return Exchange<int64_t>(*group_.control, label, own);
}

absl::Status Engine::SetInitialValue(ParamId id, const Buffer& whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, whole, std::nullopt));
  AwaitSave();
  SHARDLINE_RETURN_IF_ERROR(
      Broadcast(whole, 0, absl::StrCat("the first value of '", layout_[id].name, "'")));
  weights_->SetInitialValue(id, whole);
  return absl::OkStatus();
}

absl::Status Engine::Gather(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  const Tracer::Call call(tracer_, "gather");
  SHARDLINE_RETURN_IF_ERROR(weights_->Gather(id));
  if (round_scheduler_ != nullptr && weights_->NeedsGather(id)) {
    if (absl::Status status = round_scheduler_->AfterGather(id); !status.ok()) {
      weights_->Release(id);
      return status;
    }
  }
  ++holds_[id];
  if (layout_[id].sharded && layout_.gathers()) learner_.RecordUse(id);
  tracer_.Record(Trace::Event::USE, id);
  return absl::OkStatus();
}

absl::StatusOr<Buffer> Engine::Wait(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, true));
  const Tracer::Call call(tracer_, "wait");
  if (weights_->NeedsGather(id)) weights_->sharded().Wait(id);
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  return Destination(id);
}

absl::StatusOr<Buffer> Engine::Destination(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, true));
  return weights_->Destination(id).Slice(0, layout_[id].numel * SizeOf(layout_[id].dtype));
}

absl::Status Engine::Release(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, true));
  --holds_[id];
  weights_->Release(id);
  return absl::OkStatus();
}

absl::StatusOr<Buffer> Engine::BeginWrite(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer whole, weights_->BeginWrite(id));
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  return whole.Slice(0, layout_[id].numel * SizeOf(layout_[id].dtype));
}

absl::Status Engine::EndWrite(ParamId id, bool written) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  if (written && layout_[id].sharded) AwaitSave();
  weights_->EndWrite(id, written);
  return context_.compute.status();
}

absl::Status Engine::CommitWrites() {
  if (weights_->AnyPinned().has_value()) return absl::OkStatus();
  AwaitSave();
  SHARDLINE_RETURN_IF_ERROR(FinishUpdate());
  SHARDLINE_RETURN_IF_ERROR(weights_->CheckWrites());
  context_.reduce.WaitFor(context_.compute);
  if (layout_.shares_weights()) {
    group_.reduce->Launch(context_.reduce, {.label = "the commit of writes"});
  }
  weights_->CommitWrites();
  weights_->Publish({});
  return context_.compute.status();
}

void Engine::BeginForward() {
  const Tracer::Call call(tracer_, "begin forward");
  weights_->sharded().Rewind();
  learner_.BeginForward();
  tracer_.BeginForward();
}

absl::Status Engine::BeginBackward(bool last) {
  const Tracer::Call call(tracer_, "begin backward");
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  if (!round_scheduler_->in_pass()) tracer_.BeginBackward();
  // Not at creation, when the caller's own copy of the model still takes up memory.
  if (!std::exchange(has_trained_, true)) SHARDLINE_RETURN_IF_ERROR(FollowPlan());
  return round_scheduler_->BeginPass(last);
}

absl::Status Engine::Reduce(ParamId id, const Buffer& gradient) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, gradient, std::nullopt));
  if (!round_scheduler_->in_pass())
    return absl::FailedPreconditionError("no backward pass is under way");
  const Tracer::Call call(tracer_, "reduce");
  learner_.RecordGradient(id);
  tracer_.Record(Trace::Event::GRADIENT, id);
  return round_scheduler_->Add(id, device_->Adopt(gradient));
}

absl::Status Engine::EndBackward() {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  if (!round_scheduler_->in_pass()) return absl::OkStatus();
  const Tracer::Call call(tracer_, "end backward");
  learner_.EndBackward();
  const absl::Status status = round_scheduler_->EndPass();
  tracer_.EndBackward(activations_->Rewind());
  return status;
}

absl::Status Engine::Flush() {
  SHARDLINE_RETURN_IF_ERROR(EndBackward());
  return round_scheduler_->Flush();
}

absl::StatusOr<StepState> Engine::Step(std::span<const ParamGroup> groups) {
  ParamSet listed(layout_.size());
  for (const ParamGroup& group : groups) {
    for (const ParamId id : group.params) {
      SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
      if (listed.Has(id)) {
        return absl::InvalidArgumentError(
            absl::StrCat("'", layout_[id].name, "' is in the parameter groups twice"));
      }
      listed.Add(id);
    }
  }
  if (const std::optional<ParamId> pinned = weights_->AnyPinned()) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot update '", layout_[*pinned].name, "' inside GatheredParameters"));
  }
  const Tracer::Call call(tracer_, "update");
  SHARDLINE_RETURN_IF_ERROR(FinishSave());
  SHARDLINE_RETURN_IF_ERROR(Flush());
  SHARDLINE_RETURN_IF_ERROR(weights_->CheckWrites());
  SHARDLINE_RETURN_IF_ERROR(optimizer_->CheckAgreement(groups));
  SHARDLINE_ASSIGN_OR_RETURN(
      const bool revised, learner_.Revise(*group_.control, round_scheduler_->had_extra_rounds()));
  if (revised) SHARDLINE_RETURN_IF_ERROR(FollowPlan());
  round_scheduler_->Settle();
  SHARDLINE_ASSIGN_OR_RETURN(
      const StepState state,
      optimizer_->Step(groups, round_scheduler_->present(), round_scheduler_->shards(), *weights_,
                       ToIds(learner_.plan().gather_order())));
  round_scheduler_->Clear();
  SHARDLINE_RETURN_IF_ERROR(Adapt());
  return state;
}

absl::Status Engine::DiscardGradients() {
  SHARDLINE_RETURN_IF_ERROR(EndBackward());
  round_scheduler_->Clear();
  return absl::OkStatus();
}

}  // namespace shardline
