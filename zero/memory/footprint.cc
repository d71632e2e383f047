#include "zero/memory/footprint.h"

#include <algorithm>
#include <utility>

#include "core/base/math.h"
#include "core/kernels/exact_sum.h"
#include "core/kernels/step_state.h"
#include "zero/layout/gather_slots.h"
#include "zero/layout/gather_staging.h"

namespace shardline {
namespace {

class Predictor {
 public:
  Predictor(const EngineOptions& options, const Layout& layout, const Sizes& sizes, bool on_host,
            const Placement& placement, const Trace* trace)
      : options_(options),
        layout_(layout),
        sizes_(sizes),
        placement_(placement),
        trace_(trace),
        on_host_(on_host),
        device_(result_.memory.device),
        host_(on_host ? device_ : result_.memory.host) {
    AddWeights();
    AddState();
    AddReductions();
    AddStaging();
    AddActivations();
    AddSnapshots();
  }

  const Footprint& result() const { return result_; }

 private:
  void Rest(Tier tier, MemoryCategory category, int64_t bytes, DType dtype = DType::kFloat32) {
    if (tier != Tier::DISK) {
      (tier == Tier::HOST ? host_ : device_)[category] += bytes;
      return;
    }
    result_.disk[category] += RoundUp(bytes, kPageBytes);
    host_[MemoryCategory::kStaging] +=
        CeilDiv(bytes, sizes_.block_bytes(dtype)) * int64_t{sizeof(uint64_t)};
  }

  void Rest(Tier home, Tier tier, MemoryCategory category, int64_t bytes,
            DType dtype = DType::kFloat32) {
    Rest(home, category, bytes, dtype);
    if (tier != home) Rest(tier, category, bytes, dtype);
  }

  void AddWeights() {
    for (const ParamId id : layout_.ids()) {
      if (!layout_[id].sharded) {
        device_[MemoryCategory::kWholeWeights] += layout_.WholeBytes(id);
        continue;
      }
      Rest(layout_.weight_tier(), placement_.weights[id], MemoryCategory::kWeightShards,
           layout_[id].shard_bytes());
      Rest(layout_.weight_tier(), MemoryCategory::kWeightShards, layout_.SecondaryBytes(id));
    }
    if (!layout_.gathers()) return;
    for (const Unit& unit : layout_.units()) {
      if (placement_.Keeps(layout_, unit)) device_[MemoryCategory::kGatheredWeights] += unit.bytes;
    }
    device_[MemoryCategory::kGatheredWeights] += GatherSlots(layout_, placement_).bytes();
    device_[MemoryCategory::kStaging] += Sizes::PackedBytes(layout_, on_host_) +
                                         Sizes::SymmetricBytes(options_, layout_) +
                                         CodeStagingBytes(layout_);
  }

  void AddState() {
    const Tier home = layout_.state_tier();
    for (const ParamId id : layout_.IdsWhere(&Param::trainable, true)) {
      const Param& param = layout_[id];
      const auto add = [&](MemoryCategory category, DType dtype) {
        Rest(home, placement_.state[id], category, BytesOf(dtype, param.shard_numel), dtype);
      };
      if (!layout_.shards_lie_in_sums()) add(MemoryCategory::kGradientShards, param.gradient_dtype);
      if (param.has_master) add(MemoryCategory::kOptimizerState, DType::kFloat32);
      for (int array = 0; array < options_.moments(); ++array) {
        add(MemoryCategory::kOptimizerState, param.moment_dtypes[std::min(array, 1)]);
      }
      Rest(home, placement_.state[id], MemoryCategory::kOptimizerState,
           options_.params(static_cast<int>(id)).own_state_bytes());
    }
    // Norms, step counts and the step's state.
    const auto counters = static_cast<int64_t>(layout_.size() * sizeof(double));
    const int64_t terms = layout_.reproducible() ? kLimbs : 1;
    const int64_t rows = layout_.world_size() * (terms + Sizes::kReportWords + 1);
    device_[MemoryCategory::kGradientShards] +=
        counters * (layout_.reproducible() ? kLimbs + 1 : 1);
    device_[MemoryCategory::kOptimizerState] +=
        counters + (rows + terms + 1) * int64_t{sizeof(double)} + 2 * int64_t{sizeof(StepState)};
  }

  void AddReductions() {
    if (layout_.alone()) return;
    const int64_t bucket = sizes_.bucket_bytes(layout_);
    const bool shared = options_.share_memory() && options_.reduction() == EngineOptions::ORDERED;
    // One more receives, unless owners read in place, and one carries small weights.
    int64_t& buckets = device_[MemoryCategory::kBuckets];
    for (const Domain& domain : layout_.domains()) {
      buckets += sizes_.bucket_bytes(domain) * Sizes::kBuckets +
                 (shared ? 0 : sizes_.received_bytes(options_, domain));
    }
    buckets +=
        (layout_.domains().front().owners > 1 ? bucket : 0) + sizes_.replica_row_bytes(layout_);

    const bool sums_locally = options_.passes() > 1 && !layout_.reduces_every_pass();
    int64_t all = 0;
    int64_t largest = 0;
    for (const ParamId id : layout_.IdsWhere(&Param::trainable, true)) {
      all += layout_.WholeBytes(id);
      largest = std::max(largest, layout_.WholeBytes(id));
      if (sums_locally || placement_.deferred.Has(id)) {
        device_[MemoryCategory::kWholeGradients] +=
            layout_[id].shard_numel * layout_.owners(id) * kFloatBytes;
      }
    }
    // The caller's gradients, which wait in the pool. A trace has seen the one that overfills it.
    // Where rounds wait for gathers, the rest of a unit's gradients may come on top.
    int64_t beside = 0;
    for (const Unit& unit : layout_.units()) {
      if (unit.trainable && layout_.gathers()) beside = std::max(beside, unit.bytes - largest);
    }
    largest = (trace_ == nullptr ? largest : 0) + beside;
    device_[MemoryCategory::kWholeGradients] +=
        std::min(all, Sizes::kPoolBuckets * bucket + largest);
  }

  void AddStaging() {
    const auto chunks = [&](int count) { return count * sizes_.chunk_bytes + kPageBytes; };
    for (const Tier tier : {layout_.weight_tier(), layout_.state_tier(),
                            options_.planner().offload_activations().tier()}) {
      if (tier == Tier::DISK) host_[MemoryCategory::kStaging] += chunks(Sizes::kMoverChunks);
    }
    if (!layout_.offloads()) return;
    host_[MemoryCategory::kStaging] += chunks(Sizes::kUpdateChunks);
    if (layout_.state_tier() == Tier::DEVICE) return;
    device_[MemoryCategory::kStaging] +=
        Sizes::kGradientChunks * sizes_.width(layout_) * kFloatBytes;
  }

  void AddActivations() {
    if (trace_ == nullptr) return;
    const int64_t movable = trace_->movable_bytes();
    device_[MemoryCategory::kActivations] +=
        trace_->activation_bytes() + movable - std::min(placement_.offloaded_activations, movable);
    // The rooms of the first steps, when all were offloaded, stay.
    Rest(options_.planner().offload_activations().tier(), MemoryCategory::kActivations,
         movable + movable / 8);
  }

  void AddSnapshots() {
    if (options_.snapshot_copies() == 0) return;
    int64_t bytes = kMiB;  // For the documents.
    for (const ParamId id : layout_.ids()) {
      const Param& param = layout_[id];
      bytes += param.shard_bytes() + kPageBytes / 4;  // The latter for the file's header.
      if (!param.trainable) continue;
      if (param.has_master) bytes += param.shard_numel * kFloatBytes;
      for (int array = 0; array < options_.moments(); ++array) {
        bytes += BytesOf(param.moment_dtypes[std::min(array, 1)], param.shard_numel);
      }
      bytes += options_.params(static_cast<int>(id)).own_state_bytes();
    }
    const int64_t checksums = bytes / 4096;
    host_[MemoryCategory::kSnapshots] += options_.snapshot_copies() * (bytes + checksums);
  }

  const EngineOptions& options_;
  const Layout& layout_;
  const Sizes& sizes_;
  const Placement& placement_;
  const Trace* const trace_;
  const bool on_host_;
  Footprint result_;
  MemoryUsage& device_;
  MemoryUsage& host_;
};

}  // namespace

std::vector<MemoryUse> Footprint::List() const {
  std::vector<MemoryUse> uses;
  for (const auto& [tier, usage] :
       {std::pair(Tier::DEVICE, memory.device), std::pair(Tier::HOST, memory.host),
        std::pair(Tier::DISK, disk)}) {
    for (size_t i = 0; i < MemoryUsage::kCount; ++i) {
      const auto category = static_cast<MemoryCategory>(i);
      if (usage[category] == 0) continue;
      MemoryUse& use = uses.emplace_back();
      use.set_kind(MemoryUsage::Name(category));
      use.set_tier(tier);
      use.set_bytes(usage[category]);
    }
  }
  return uses;
}

Footprint PredictFootprint(const EngineOptions& options, const Layout& layout, const Sizes& sizes,
                           bool on_host, const Placement& placement, const Trace* trace) {
  return Predictor(options, layout, sizes, on_host, placement, trace).result();
}

}  // namespace shardline
