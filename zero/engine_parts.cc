#include "zero/engine_parts.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "zero/profile/replanner.h"

namespace shardline {
namespace {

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
  if (options.moments() < 0 || options.moments() > 2) return invalid("moments must be 0, 1 or 2");
  if (options.chunk_bytes() < 0 || std::popcount<uint64_t>(options.chunk_bytes()) > 1) {
    return invalid("chunk_bytes must be a power of two");
  }
  for (const ParamSpec& param : options.params()) {
    if (param.numel() <= 0) return invalid("'", param.name(), "' has no elements");
  }
  return CheckMesh(options, group.control->size());
}

// A tiny model is not worth the time that measuring takes.
bool NeedsLink(const EngineOptions& options, const Layout& layout) {
  int64_t bytes = 0;
  for (const ParamId id : layout.ids()) bytes += layout.WholeBytes(id);
  return layout.domains().front().ranks > 1 && !options.share_memory() && !options.has_link() &&
         bytes >= kMiB;
}

}  // namespace

EngineParts::EngineParts(EngineOptions given_options, std::unique_ptr<Device> given_device,
                         Group given_group, Subgroups given_subgroups, Layout given_layout,
                         Budget budget, Sizes given_sizes, Streams given_streams,
                         OffloadResources resources)
    : options(std::move(given_options)),
      device(std::move(given_device)),
      group(std::move(given_group)),
      subgroups(std::move(given_subgroups)),
      layout(std::move(given_layout)),
      sizes(given_sizes),
      streams(std::move(given_streams)),
      ledger(layout, *device, std::move(budget), group.control->job_rank(layout.rank())),
      tiers(*device, ledger, sizes, std::move(resources)),
      context{.options = options,
              .layout = layout,
              .sizes = sizes,
              .device = *device,
              .ledger = ledger,
              .tiers = tiers,
              .kernels = device->kernels(),
              .group = group,
              .subgroups = subgroups,
              .ranges = ranges,
              .compute = device->compute_stream(),
              .gather = streams.gather ? *streams.gather : device->compute_stream(),
              .reduce = streams.reduce ? *streams.reduce : device->compute_stream(),
              .copy = *streams.copy,
              .replicate = streams.replicate ? *streams.replicate
                           : streams.reduce  ? *streams.reduce
                                             : device->compute_stream()},
      tracer(context, *timeline),
      learner(layout, Sizes::kPoolBuckets * sizes.bucket_bytes(layout)) {
  const auto record = [&](Subgroup& ranks, const char* reduce_lane) {
    if (ranks.gather) ranks.gather = Recorded(std::move(ranks.gather), "gather", timeline, ranges);
    if (ranks.reduce)
      ranks.reduce = Recorded(std::move(ranks.reduce), reduce_lane, timeline, ranges);
  };
  record(group, "reduce");
  record(subgroups.secondary, "reduce");
  for (Subgroup& ranks : subgroups.shards) record(ranks, "reduce");
  for (Subgroup& ranks : subgroups.replicas) record(ranks, "replicas");
  if (device->is_host() && streams.replicate) ranges.SetLane(*streams.replicate, "replica stream");
  if (device->is_host() && streams.gather) ranges.SetLane(*streams.gather, "gather stream");
  if (device->is_host() && streams.reduce) ranges.SetLane(*streams.reduce, "reduce stream");
}

absl::StatusOr<std::unique_ptr<EngineParts>> EngineParts::Create(EngineOptions options,
                                                                 std::unique_ptr<Device> device,
                                                                 Group group,
                                                                 OffloadResources resources) {
  SHARDLINE_RETURN_IF_ERROR(Validate(options, group));
  for (OffloadOptions* offload :
       {options.mutable_offload_state(), options.mutable_offload_weights()}) {
    if (offload->tier() == Tier::HOST && device->is_host()) offload->set_tier(Tier::DEVICE);
  }
  options.set_symmetric_memory(group.symmetric_memory != nullptr);
  Layout layout(options, group.control->rank(), group.control->size());
  SHARDLINE_ASSIGN_OR_RETURN(Subgroups subgroups, Subgroups::Split(layout, group));
  const Subgroup& shard_group = subgroups.ShardGroup(0, group);
  if (options.share_memory() && shard_group.shared_memory == nullptr) {
    return absl::InvalidArgumentError("share_memory needs shard groups with shared memory");
  }
  Streams streams;
  SHARDLINE_ASSIGN_OR_RETURN(streams.copy, device->CreateStream());
  if (!layout.alone() || layout.gathers()) {
    SHARDLINE_ASSIGN_OR_RETURN(streams.gather, device->CreateStream());
  }
  if (!layout.alone()) {
    SHARDLINE_ASSIGN_OR_RETURN(streams.reduce, device->CreateStream());
  }
  if (std::ranges::max(layout.domains(), {}, &Domain::replicas).replicas > 1) {
    SHARDLINE_ASSIGN_OR_RETURN(streams.replicate, device->CreateStream());
  }
  if (NeedsLink(options, layout)) {
    SHARDLINE_ASSIGN_OR_RETURN(
        *options.mutable_link(),
        MeasureLink(layout, *device, group, *shard_group.gather, *streams.gather));
    layout = Layout(options, layout.rank(), layout.world_size());
  }
  SHARDLINE_ASSIGN_OR_RETURN(Budget budget,
                             AgreeOnBudget(options, layout, *device, *group.control));
  SHARDLINE_ASSIGN_OR_RETURN(const Sizes sizes,
                             FitSizes(options, layout, device->is_host(), budget));
  return absl::WrapUnique(new EngineParts(
      std::move(options), std::move(device), std::move(group), std::move(subgroups),
      std::move(layout), std::move(budget), sizes, std::move(streams), std::move(resources)));
}

absl::Status EngineParts::Allocate() {
  SHARDLINE_RETURN_IF_ERROR(tiers.Open(options, layout, group));
  SHARDLINE_ASSIGN_OR_RETURN(weights, Weights::Create(context));
  SHARDLINE_RETURN_IF_ERROR(ResizeGatherMemory(Replanner::FirstPlacement(context)));
  SHARDLINE_ASSIGN_OR_RETURN(optimizer, Optimizer::Create(context));
  SHARDLINE_ASSIGN_OR_RETURN(auto shards, GradientShards::Create(context));
  scheduler = std::make_unique<RoundScheduler>(context, std::move(shards));
  SHARDLINE_ASSIGN_OR_RETURN(activations, Activations::Create(context));
  return absl::OkStatus();
}

absl::Status EngineParts::CheckId(ParamId id) const {
  if (static_cast<size_t>(id) < layout.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("there is no parameter ", static_cast<int>(id)));
}

absl::Status EngineParts::CheckSize(ParamId id, const Buffer& buffer,
                                    std::optional<DType> dtype) const {
  SHARDLINE_RETURN_IF_ERROR(CheckId(id));
  const int64_t bytes = layout[id].numel * SizeOf(dtype.value_or(layout[id].dtype));
  if (buffer.size() == bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("'", layout[id].name, "' needs ", bytes, " bytes, not ", buffer.size()));
}

absl::Status EngineParts::CheckTraining() {
  if (scheduler == nullptr) return absl::FailedPreconditionError("the engine has been destroyed");
  SHARDLINE_RETURN_IF_ERROR(AwaitUpdate());
  return context.reduce.status();
}

absl::Status EngineParts::CheckWholeWeights(std::optional<ParamId> id) const {
  if (weights->whole().allocated() || (id && layout[*id].sharded)) return absl::OkStatus();
  return absl::FailedPreconditionError("the weights are offloaded; reload them first");
}

absl::Status EngineParts::AwaitUpdate() {
  return optimizer == nullptr ? absl::OkStatus() : optimizer->Finish();
}

void EngineParts::AwaitSave() {
  if (save == nullptr) return;
  const Ranges::Range range = ranges.OfCall("wait_for_save");
  save_status = save->Wait();
  save.reset();
}

absl::Status EngineParts::AwaitIdle() {
  AwaitSave();
  SHARDLINE_RETURN_IF_ERROR(AwaitUpdate());
  context.compute.WaitFor(context.gather);
  scheduler->shards().Finish(context.compute);
  return context.compute.Synchronize();
}

absl::Status EngineParts::BeginGathers(Phase phase) {
  GatherScheduler* gathers = weights->sharded().scheduler();
  if (gathers == nullptr) return absl::OkStatus();
  SHARDLINE_RETURN_IF_ERROR(EnsureGatherMemory());
  if (phase != Phase::kBackward) return gathers->Begin(phase);
  return gathers->phase() == phase ? absl::OkStatus() : gathers->Begin(phase, scheduler.get());
}

absl::Status EngineParts::EndGathers() {
  GatherScheduler* gathers = weights->sharded().scheduler();
  return gathers == nullptr ? absl::OkStatus() : gathers->End();
}

void EngineParts::AbandonGathers() {
  if (GatherScheduler* gathers = weights->sharded().scheduler()) gathers->Abandon();
}

absl::Status EngineParts::EndBackward() {
  SHARDLINE_RETURN_IF_ERROR(CheckTraining());
  if (!scheduler->in_pass()) return absl::OkStatus();
  const Tracer::Call call(tracer, "end backward");
  const Ranges::Range range = ranges.OfCall("finish_backward");
  SHARDLINE_RETURN_IF_ERROR(EndGathers());
  learner.EndBackward();
  const absl::Status status = scheduler->EndPass();
  tracer.EndBackward(activations->TakeOfferedBytes());
  return status;
}

absl::Status EngineParts::FlushGradients() {
  SHARDLINE_RETURN_IF_ERROR(EndBackward());
  SHARDLINE_RETURN_IF_ERROR(scheduler->shards().Unpark());
  return scheduler->flushed() ? absl::OkStatus() : scheduler->Flush();
}

absl::Status EngineParts::ResizeGatherMemory(const Placement& placement) {
  weights->sharded().FreeUnneeded(placement);
  return lacks_gather_memory ? absl::OkStatus() : weights->sharded().AllocateNeeded(placement);
}

absl::Status EngineParts::EnsureGatherMemory() {
  if (!lacks_gather_memory) return absl::OkStatus();
  SHARDLINE_RETURN_IF_ERROR(weights->sharded().AllocateNeeded(Replanner::FirstPlacement(context)));
  lacks_gather_memory = false;
  return absl::OkStatus();
}

absl::Status EngineParts::Unpark() {
  AwaitSave();
  SHARDLINE_RETURN_IF_ERROR(weights->sharded().Unpark());
  SHARDLINE_RETURN_IF_ERROR(EnsureGatherMemory());
  if (scheduler == nullptr) return absl::OkStatus();
  SHARDLINE_RETURN_IF_ERROR(scheduler->shards().Unpark());
  return optimizer->state().Unpark();
}

}  // namespace shardline
