#include "zero/engine.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "comm/exchange.h"
#include "core/poll.h"
#include "core/status_macros.h"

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
  for (const ParamSpec& param : options.params()) {
    if (param.numel() <= 0) return invalid("'", param.name(), "' has no elements");
  }
  return absl::OkStatus();
}

int64_t MaxWidth(const EngineOptions& options, const Layout& layout, const Device& device) {
  int64_t all_shards = 0;
  for (const ParamId id : layout.ids()) all_shards += layout[id].shard_numel;
  const int64_t bucket = std::min(options.reduce_bucket_size(),
                                  device.preferred_bucket_bytes() / SizeOf(DType::kFloat32));
  const int64_t width = std::min(all_shards, bucket / layout.owners());
  return std::max<int64_t>(width / kBlockElements, 1) * kBlockElements;
}

std::vector<ParamId> ToIds(const google::protobuf::RepeatedField<int32_t>& indices) {
  std::vector<ParamId> ids;
  for (const int32_t index : indices) ids.push_back(static_cast<ParamId>(index));
  return ids;
}

}  // namespace

Engine::Engine(EngineOptions options, std::unique_ptr<Device> device, Group group, Layout layout,
               Streams streams)
    : options_(std::move(options)),
      device_(std::move(device)),
      group_(std::move(group)),
      layout_(std::move(layout)),
      streams_(std::move(streams)),
      ledger_(layout_, *device_),
      context_{.options = options_,
               .layout = layout_,
               .device = *device_,
               .ledger = ledger_,
               .kernels = device_->kernels(),
               .group = group_,
               .compute = device_->compute_stream(),
               .gather = layout_.alone() ? device_->compute_stream() : *streams_.gather,
               .reduce = layout_.alone() ? device_->compute_stream() : *streams_.reduce,
               .copy = *streams_.copy,
               .max_width = MaxWidth(options_, layout_, *device_)},
      learner_(layout_),
      holds_(layout_.size()) {}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(EngineOptions options,
                                                       std::unique_ptr<Device> device,
                                                       Group group) {
  SHARDLINE_RETURN_IF_ERROR(Validate(options, group));
  Layout layout(options, group.control->rank(), group.control->size());
  Streams streams;
  SHARDLINE_ASSIGN_OR_RETURN(streams.copy, device->CreateStream());
  if (!layout.alone()) {
    SHARDLINE_ASSIGN_OR_RETURN(streams.gather, device->CreateStream());
    SHARDLINE_ASSIGN_OR_RETURN(streams.reduce, device->CreateStream());
  }
  auto engine = absl::WrapUnique(new Engine(std::move(options), std::move(device), std::move(group),
                                            std::move(layout), std::move(streams)));
  SHARDLINE_RETURN_IF_ERROR(engine->Allocate());
  return engine;
}

absl::Status Engine::Allocate() {
  SHARDLINE_ASSIGN_OR_RETURN(weights_, Weights::Create(context_));
  SHARDLINE_ASSIGN_OR_RETURN(optimizer_, Optimizer::Create(context_));
  SHARDLINE_ASSIGN_OR_RETURN(auto shards, GradientShards::Create(context_));
  reducer_ = std::make_unique<Reducer>(context_, std::move(shards));
  return absl::OkStatus();
}

Engine::~Engine() { Quiesce(); }

void Engine::Quiesce() {
  if (!group_.one_order) return Abandon();
  // The host may be far ahead of its GPU and of the other ranks. The watchdog bounds the wait.
  for (Stream* stream : {&context_.gather, &context_.reduce, &context_.copy, &context_.compute}) {
    stream->Synchronize().IgnoreError();
  }
}

void Engine::Abandon() {
  const std::vector<EventPtr> ends = {context_.gather.Record(), context_.reduce.Record(),
                                      context_.copy.Record(), context_.compute.Record()};
  if (!Poll([&] { return std::ranges::all_of(ends, &Event::Reached); }, kGracePeriod)) {
    group_.gather->Abort();
    group_.reduce->Abort();
  }
  for (const EventPtr& end : ends) end->Synchronize().IgnoreError();
}

void Engine::StopTraining() {
  Quiesce();
  reducer_.reset();
  optimizer_.reset();
}

Engine::Peaks Engine::peaks() const {
  return {weights_->sharded().peak_gathered_bytes(),
          reducer_ == nullptr ? 0 : reducer_->peak_waiting_bytes()};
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

absl::Status Engine::CheckTraining() const {
  if (reducer_ == nullptr) return absl::FailedPreconditionError("the engine has been destroyed");
  return context_.reduce.status();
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

absl::Status Engine::Load(ParamId id, const Buffer& whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, whole, std::nullopt));
  SHARDLINE_RETURN_IF_ERROR(
      Broadcast(whole, 0, absl::StrCat("the first value of '", layout_[id].name, "'")));
  weights_->Load(id, whole);
  return absl::OkStatus();
}

absl::Status Engine::Gather(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  SHARDLINE_RETURN_IF_ERROR(weights_->Gather(id));
  if (reducer_ != nullptr && weights_->NeedsGather(id)) {
    if (absl::Status status = reducer_->AfterGather(id); !status.ok()) {
      weights_->Release(id);
      return status;
    }
  }
  ++holds_[id];
  if (layout_[id].sharded && !options_.share_memory()) learner_.RecordUse(id);
  return absl::OkStatus();
}

absl::StatusOr<Buffer> Engine::Wait(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, true));
  const Buffer whole = weights_->Wait(id);
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  return whole.Slice(0, layout_[id].numel * SizeOf(layout_[id].dtype));
}

absl::Status Engine::Release(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, true));
  --holds_[id];
  weights_->Release(id);
  return absl::OkStatus();
}

absl::StatusOr<Buffer> Engine::Pin(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer whole, weights_->Pin(id));
  SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  return whole.Slice(0, layout_[id].numel * SizeOf(layout_[id].dtype));
}

absl::Status Engine::Unpin(ParamId id, bool written) {
  SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  weights_->Unpin(id, written);
  return context_.compute.status();
}

absl::Status Engine::CommitWrites() {
  if (weights_->AnyPinned().has_value()) return absl::OkStatus();
  SHARDLINE_RETURN_IF_ERROR(weights_->CheckWrites());
  context_.reduce.WaitFor(context_.compute);
  if (options_.share_memory()) {
    group_.reduce->Launch(context_.reduce, {.label = "the commit of writes"});
  }
  weights_->CommitWrites();
  weights_->Publish({});
  return context_.compute.status();
}

void Engine::BeginForward() {
  weights_->sharded().Rewind();
  learner_.BeginForward();
}

absl::Status Engine::FollowPlan() {
  weights_->sharded().Follow(ToIds(plan().gather_order()));
  return reducer_->Follow(ToIds(plan().reduce_order()));
}

absl::Status Engine::BeginBackward(bool last) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  // Not at creation, when the caller's own copy of the model still takes up memory.
  if (!std::exchange(has_trained_, true)) SHARDLINE_RETURN_IF_ERROR(FollowPlan());
  return reducer_->BeginPass(last || layout_.reduces_every_pass());
}

absl::Status Engine::Reduce(ParamId id, const Buffer& gradient) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, gradient, std::nullopt));
  if (!reducer_->in_pass()) return absl::FailedPreconditionError("no backward pass is under way");
  learner_.RecordGradient(id);
  return reducer_->Add(id, device_->Adopt(gradient));
}

absl::Status Engine::EndBackward() {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  if (reducer_->in_pass()) learner_.EndBackward();
  return reducer_->EndPass();
}

absl::Status Engine::Flush() {
  SHARDLINE_RETURN_IF_ERROR(EndBackward());
  return reducer_->Flush();
}

absl::StatusOr<StepState> Engine::Step(std::span<const ParamGroup> groups) {
  for (const ParamGroup& group : groups) {
    for (const ParamId id : group.params) SHARDLINE_RETURN_IF_ERROR(CheckHeld(id, false));
  }
  if (const std::optional<ParamId> pinned = weights_->AnyPinned()) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot update '", layout_[*pinned].name, "' inside GatheredParameters"));
  }
  SHARDLINE_RETURN_IF_ERROR(Flush());
  SHARDLINE_RETURN_IF_ERROR(weights_->CheckWrites());
  SHARDLINE_RETURN_IF_ERROR(optimizer_->CheckAgreement(groups));
  SHARDLINE_ASSIGN_OR_RETURN(const bool revised,
                             learner_.Revise(*group_.control, reducer_->had_extra_rounds()));
  if (revised) SHARDLINE_RETURN_IF_ERROR(FollowPlan());
  reducer_->Settle();
  SHARDLINE_ASSIGN_OR_RETURN(
      const StepState state,
      optimizer_->Step(groups, reducer_->present(), reducer_->shards(), *weights_));
  reducer_->Clear();
  return state;
}

absl::Status Engine::DiscardGradients() {
  SHARDLINE_RETURN_IF_ERROR(EndBackward());
  reducer_->Clear();
  return absl::OkStatus();
}

absl::StatusOr<Buffer> Engine::GatherShards(ParamId id, const Buffer& shard, const char* what) {
  const std::string label = absl::StrCat("the ", what, " of '", layout_[id].name, "'");
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer whole,
      ledger_.Allocate(Holding::kCopies, shard.size() * layout_.owners(), label));
  context_.compute.WaitFor(context_.reduce);
  if (layout_.owners() == 1) {
    context_.kernels.Copy(context_.compute, shard.data(), whole.data(), shard.size());
    SHARDLINE_RETURN_IF_ERROR(context_.compute.status());
  } else {
    SHARDLINE_RETURN_IF_ERROR(RunOnGatherStream({.kind = Collective::Kind::kAllGather,
                                                 .label = label,
                                                 .send = shard.data(),
                                                 .receive = whole.data(),
                                                 .bytes = shard.size()}));
  }
  return whole.Slice(0, layout_[id].numel * SizeOf(DType::kFloat32));
}

absl::StatusOr<Buffer> Engine::ReadGradient(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  SHARDLINE_RETURN_IF_ERROR(Flush());
  if (!reducer_->present().Has(id)) return Buffer();
  return GatherShards(id, reducer_->shards()[id], "gradient");
}

absl::Status Engine::WriteGradient(ParamId id, const Buffer& whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, whole, DType::kFloat32));
  SHARDLINE_RETURN_IF_ERROR(Flush());
  return reducer_->Overwrite(id, whole);
}

absl::StatusOr<Buffer> Engine::ReadState(ParamId id, Optimizer::State state) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer shard, optimizer_->Shard(id, state, *weights_));
  return GatherShards(id, shard, "optimizer state");
}

absl::Status Engine::WriteState(ParamId id, Optimizer::State state, const Buffer& whole) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckSize(id, whole, DType::kFloat32));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer shard, optimizer_->Shard(id, state, *weights_));
  context_.kernels.Copy(context_.compute, layout_.OwnPart(id, {whole.data()}).data, shard.data(),
                        layout_.Owned(id) * SizeOf(DType::kFloat32));
  return context_.compute.status();
}

absl::StatusOr<int64_t> Engine::ReadSteps(ParamId id) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  return optimizer_->Steps(id);
}

absl::Status Engine::WriteSteps(ParamId id, int64_t steps) {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  return optimizer_->SetSteps(id, steps);
}

}  // namespace shardline
