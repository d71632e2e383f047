#include "zero/memory/budget.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/collective/exchange.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/base/usable_memory.h"
#include "core/kernels/jobs.h"
#include "zero/layout/format_bytes.h"
#include "zero/memory/footprint.h"

namespace shardline {
namespace {

// Below these, buffers save nothing that matters.
constexpr int64_t kMinWidth = 16384;
constexpr int64_t kMinChunkBytes = kMiB;

// Rounds must begin between the blocks of a norm, and on disk between those of a checksum.
Sizes Aligned(Sizes sizes, const Layout& layout) {
  int64_t unit = kBlockElements;
  if (layout.state_tier() == Tier::DISK) {
    const auto any = [&](auto test) { return std::ranges::any_of(layout.ids(), test); };
    // A chunk must hold Sizes::kCodedBlockElements of every array of an update.
    if (any([&](ParamId id) { return IsCoded(layout[id].moment_dtypes[0]); })) {
      sizes.chunk_bytes = std::max(sizes.chunk_bytes, kMinChunkBytes);
    }
    // Wider rounds get larger blocks, so 16-bit gradients are cut for the largest.
    unit = any([&](ParamId id) { return layout[id].gradient_dtype != DType::kFloat32; })
               ? Sizes::kLargestBlockBytes / SizeOf(DType::kBFloat16)
               : sizes.block_bytes() / kFloatBytes;
  }
  sizes.max_width = std::max<int64_t>(sizes.max_width / unit, 1) * unit;
  return sizes;
}

Sizes Preferred(const EngineOptions& options, const Layout& layout, bool on_host) {
  int64_t all_shards = 0;
  for (const ParamId id : layout.ids()) all_shards += layout[id].shard_numel;
  const int64_t bucket_bytes = std::max(PreferredBucketBytes(on_host), layout.launch_bytes());
  const int64_t bucket = std::min(options.reduce_bucket_size(), bucket_bytes / kFloatBytes);
  const int64_t chunk = options.chunk_bytes() > 0
                            ? options.chunk_bytes()
                            : std::max(8 * kMiB, PreferredBucketBytes(on_host) / 4);
  // An update has five arrays at most.
  const auto enough = static_cast<int64_t>(std::bit_ceil<uint64_t>(5 * all_shards * kFloatBytes));
  return {.max_width = std::min(all_shards, bucket / layout.domains().front().owners),
          .prefetch = options.prefetch_size(),
          .chunk_bytes = std::max(std::min(chunk, enough), Sizes::kChunkBlocks * kPageBytes)};
}

// `sizes` with one of them halved, for each that can be.
std::vector<Sizes> Smaller(const Sizes& sizes, const Layout& layout) {
  std::vector<Sizes> smaller;
  if (sizes.prefetch != Placement::kNoPrefetch) {
    smaller.push_back(sizes);
    const int64_t useful = std::min(sizes.prefetch, layout.sharded_numel());
    smaller.back().prefetch = useful < kMinWidth ? Placement::kNoPrefetch : useful / 2;
  }
  if (sizes.max_width > kMinWidth) {
    smaller.push_back(sizes);
    smaller.back().max_width = std::max(sizes.max_width / 2, kMinWidth);
  }
  if (sizes.chunk_bytes > kMinChunkBytes) {
    smaller.push_back(sizes);
    smaller.back().chunk_bytes /= 2;
  }
  return smaller;
}

Footprint Predict(const EngineOptions& options, const Layout& layout, bool on_host,
                  const Sizes& sizes) {
  return PredictFootprint(options, layout, sizes, on_host, Placement(layout, sizes.prefetch));
}

// A sentence with the smallest budget for `memory` under each lossy option that makes it smaller
// than `least`, or nothing.
std::string LossyRemedies(const EngineOptions& given, const Layout& layout, bool on_host,
                          Memory memory, int64_t least) {
  Budget none;
  none.device.bytes = none.host.bytes = 0;
  std::vector<std::string> found;
  const auto offer = [&](bool moments, bool masters, const std::string& what) {
    EngineOptions options = given;
    options.set_eight_bit_moments(given.eight_bit_moments() || moments);
    options.set_bf16_masters(given.bf16_masters() || masters);
    const Layout other(options, layout.rank(), layout.world_size());
    const Sizes smallest = ShrinkSizes(options, other, on_host, none);
    const int64_t bytes = Predict(options, other, on_host, smallest).memory[memory].total();
    if (bytes < least) found.push_back(absl::StrCat(bytes, " bytes with ", what));
  };
  if (given.moments() > 0) {
    offer(true, false, "moments in 8 bits (" + layout.NameOf("eight_bit_moments") + ")");
  }
  offer(false, true, "no master weights (" + layout.NameOf("bf16_masters") + ")");
  if (found.size() == 2) offer(true, true, "both");
  if (found.empty()) return "";
  return ". Options that are lossy would lower it to " + absl::StrJoin(found, ", or ");
}

absl::Status Refusal(const EngineOptions& options, const Layout& layout, const Footprint& least,
                     const Budget& budget, bool on_host) {
  std::vector<std::string> parts;
  for (const Memory memory : {Memory::kDevice, Memory::kHost}) {
    MemoryUsage needed = least.memory[memory];
    if (needed.total() <= budget[memory].bytes) continue;
    parts.push_back(absl::StrCat(budget[memory].source, " is ", FormatBytes(budget[memory].bytes),
                                 ", but the smallest budget that can be met is ", needed.total(),
                                 " bytes. That is ", needed.Describe(), ". To need less, "));
    // These shrink no further.
    needed[MemoryCategory::kGatheredWeights] = needed[MemoryCategory::kBuckets] = 0;
    absl::StrAppend(&parts.back(), BestRemedy(layout, needed, on_host ? Memory::kHost : memory),
                    LossyRemedies(options, layout, on_host, memory, least.memory[memory].total()));
  }
  return absl::InvalidArgumentError(absl::StrJoin(parts, ". Also, "));
}

}  // namespace

absl::StatusOr<Budget> AgreeOnBudget(const EngineOptions& options, const Layout& layout,
                                     const Device& device, Channel& control) {
  const MemoryBudget& given = options.memory_budget();
  Budget budget;
  if (given.has_device()) budget.device = {given.device(), layout.NameOf("memory_budget.device")};
  Limit& host = device.is_host() ? budget.device : budget.host;
  const std::string host_name = layout.NameOf("memory_budget.host");
  if (given.has_host()) {
    host = {given.host(), host_name};
  } else if (layout.offloads() && host.source.empty()) {
    const int64_t share = UsableMemory() / std::max(options.ranks_on_host(), 1);
    SHARDLINE_ASSIGN_OR_RETURN(const std::vector<int64_t> shares,
                               Exchange<int64_t>(control, "the memory budget", {&share, 1}));
    host = {std::ranges::min(shares),
            "a rank's share of host memory, the default for " + host_name + ","};
  }
  return budget;
}

int64_t Excess(const PerMemory<MemoryUsage>& needed, const Budget& budget) {
  return std::max<int64_t>(needed.device.total() - budget.device.bytes, 0) +
         std::max<int64_t>(needed.host.total() - budget.host.bytes, 0);
}

Sizes ShrinkSizes(const EngineOptions& options, const Layout& layout, bool on_host,
                  const Budget& budget) {
  const auto excess = [&](const Sizes& sizes) {
    return Excess(Predict(options, layout, on_host, Aligned(sizes, layout)).memory, budget);
  };
  Sizes sizes = Preferred(options, layout, on_host);
  while (excess(sizes) > 0) {
    const std::vector<Sizes> smaller = Smaller(sizes, layout);
    if (smaller.empty()) break;
    sizes = std::ranges::min(smaller, {}, excess);
  }
  return Aligned(sizes, layout);
}

absl::StatusOr<Sizes> FitSizes(const EngineOptions& options, const Layout& layout, bool on_host,
                               const Budget& budget) {
  const Sizes sizes = ShrinkSizes(options, layout, on_host, budget);
  const Footprint needed = Predict(options, layout, on_host, sizes);
  if (Excess(needed.memory, budget) > 0) return Refusal(options, layout, needed, budget, on_host);
  return sizes;
}

}  // namespace shardline
