#include "zero/footprint.h"

#include <algorithm>

#include "core/math.h"
#include "core/step_state.h"

namespace shardline {
namespace {

constexpr int64_t kFloat = SizeOf(DType::kFloat32);

class Predictor {
 public:
  Predictor(const EngineOptions& options, const Layout& layout, const Sizes& sizes, bool on_host)
      : options_(options),
        layout_(layout),
        sizes_(sizes),
        device_(result_.memory.device),
        host_(on_host ? device_ : result_.memory.host) {
    AddWeights();
    AddState();
    AddReductions();
    AddStaging();
  }

  const Footprint& result() const { return result_; }

 private:
  void Rest(Tier tier, Holding holding, int64_t bytes, int64_t& on_disk) {
    if (tier != Tier::DISK) {
      (tier == Tier::HOST ? host_ : device_)[holding] += bytes;
      return;
    }
    on_disk += RoundUp(bytes, kPageBytes);
    host_[Holding::kStaging] += CeilDiv(bytes, sizes_.block_bytes()) * int64_t{sizeof(uint64_t)};
  }

  void AddWeights() {
    for (const ParamId id : layout_.ids()) {
      if (!layout_[id].sharded) {
        device_[Holding::kWholeWeights] += layout_.WholeBytes(id);
        continue;
      }
      Rest(layout_.weight_tier(), Holding::kWeightShards, layout_[id].shard_bytes(),
           result_.weights_on_disk);
    }
    if (!layout_.gathers()) return;
    device_[Holding::kGatheredWeights] =
        sizes_.arena_bytes(layout_) + Sizes::SmallBytes(Sizes::LargestBytes(layout_));
  }

  void AddState() {
    for (const ParamId id : layout_.IdsWhere(&Param::trainable, true)) {
      const int64_t bytes = layout_[id].shard_numel * kFloat;
      Rest(layout_.state_tier(), Holding::kGradientShards, bytes, result_.state_on_disk);
      const int masters = layout_[id].dtype == DType::kFloat32 ? 0 : 1;
      for (int array = 0; array < options_.moments() + masters; ++array) {
        Rest(layout_.state_tier(), Holding::kOptimizerState, bytes, result_.state_on_disk);
      }
    }
    // Norms, step counts and the step's state.
    const auto counters = static_cast<int64_t>(layout_.size() * sizeof(double));
    device_[Holding::kGradientShards] += counters;
    device_[Holding::kOptimizerState] +=
        counters +
        static_cast<int64_t>((layout_.owners() + 1) * sizeof(double) + sizeof(StepState));
  }

  void AddReductions() {
    if (layout_.alone()) return;
    const int64_t bucket = sizes_.bucket_bytes(layout_);
    const bool shared = options_.share_memory() && options_.reduction() == EngineOptions::ORDERED;
    // One more receives, unless owners read in place, and one carries small weights.
    device_[Holding::kBuckets] =
        bucket * (Sizes::kBuckets + (shared ? 0 : 1) + (layout_.owners() > 1 ? 1 : 0));

    const bool sums_locally = options_.accumulates() && !layout_.reduces_every_pass();
    int64_t all = 0;
    int64_t largest = 0;
    for (const ParamId id : layout_.IdsWhere(&Param::trainable, true)) {
      all += layout_.WholeBytes(id);
      largest = std::max(largest, layout_.WholeBytes(id));
      if (sums_locally) {
        device_[Holding::kWholeGradients] += layout_[id].shard_numel * layout_.owners() * kFloat;
      }
    }
    // The caller's gradients, which wait in the pool.
    device_[Holding::kWholeGradients] += std::min(all, Sizes::kPoolBuckets * bucket + largest);
  }

  void AddStaging() {
    if (!layout_.offloads()) return;
    const auto chunks = [&](int count) { return count * sizes_.chunk_bytes + kPageBytes; };
    if (layout_.weight_tier() == Tier::DISK)
      host_[Holding::kStaging] += chunks(Sizes::kMoverChunks);
    if (layout_.state_tier() == Tier::DISK) host_[Holding::kStaging] += chunks(Sizes::kMoverChunks);
    host_[Holding::kStaging] += chunks(Sizes::kUpdateChunks);
    if (layout_.state_tier() == Tier::DEVICE) return;
    device_[Holding::kStaging] += Sizes::kGradientChunks * sizes_.max_width * kFloat;
  }

  const EngineOptions& options_;
  const Layout& layout_;
  const Sizes& sizes_;
  Footprint result_;
  Holdings& device_;
  Holdings& host_;
};

}  // namespace

Footprint PredictFootprint(const EngineOptions& options, const Layout& layout, const Sizes& sizes,
                           bool on_host) {
  return Predictor(options, layout, sizes, on_host).result();
}

}  // namespace shardline
