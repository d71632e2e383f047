#include "zero/memory/memory_usage.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/math.h"
#include "zero/layout/format_bytes.h"

namespace shardline {

const char* MemoryUsage::Name(MemoryCategory category) {
  // In the order of MemoryCategory.
  constexpr std::array kNames = {"whole weights",   "weight shards",   "gathered weights",
                                 "whole copies",    "gradient shards", "whole gradients",
                                 "optimizer state", "buckets",         "activations",
                                 "snapshots",       "staging buffers"};
  static_assert(kNames.size() == kCount);
  return kNames[static_cast<size_t>(category)];
}

std::string MemoryUsage::Describe() const {
  std::vector<std::string> parts;
  for (size_t i = 0; i < kCount; ++i) {
    if (bytes_[i] > 0)
      parts.push_back(
          absl::StrCat(FormatBytes(bytes_[i]), " of ", Name(static_cast<MemoryCategory>(i))));
  }
  return absl::StrCat(FormatBytes(total()), parts.empty() ? "" : ": ", absl::StrJoin(parts, ", "));
}

std::string BestRemedy(const Layout& layout, const MemoryUsage& usage, Memory memory) {
  const Domain& domain = layout.domains().front();
  const auto saved_by_sharding = [&](int64_t whole) { return whole - whole / domain.ranks; };
  const int64_t state =
      usage[MemoryCategory::kGradientShards] + usage[MemoryCategory::kOptimizerState];
  const int64_t whole = usage[MemoryCategory::kWholeWeights];
  const int stage = layout.stage();
  const bool to_disk = memory == Memory::kHost;
  // Offload needs staging buffers, which may take more than a small model saves.
  constexpr int64_t kWorthOffloading = 8 * kMiB;
  const Tier far = to_disk ? Tier::DISK : Tier::HOST;
  const auto offloadable = [&](Tier tier, int64_t bytes) {
    return tier >= far || (to_disk && bytes < kWorthOffloading) ? 0 : bytes;
  };
  // A lone rank's weights are whole only because nothing is offloaded.
  const int64_t shards =
      usage[MemoryCategory::kWeightShards] + (layout.alone() && !layout.offloads() ? whole : 0);
  const auto lower = [&](const std::string& field) { return "lower " + layout.NameOf(field); };
  const auto offload = [&](const std::string& field, const std::string& stages) {
    return to_disk ? "set " + layout.NameOf(field + ".tier") + " to " + layout.NameOf("DISK")
                   : "use " + layout.NameOf(field) + ", at stage " + stages;
  };
  const std::string raise = "raise " + layout.NameOf("stage") + " to ";
  const std::pair<int64_t, std::string> remedies[] = {
      {1, "use more ranks or a smaller model"},
      {stage == 0 ? saved_by_sharding(state) : 0, raise + "1 or more"},
      {stage < 2 ? usage[MemoryCategory::kWholeGradients] : 0, raise + "2 or 3"},
      {saved_by_sharding(whole), stage < 3 ? raise + "3" : lower("persistence_threshold")},
      {domain.replicas > 1 ? (state + shards) / 2 : 0, "raise " + layout.NameOf("shard_size")},
      {layout.secondary_size() > 1 ? shards / 2 : 0, "raise " + layout.NameOf("secondary_size")},
      {usage[MemoryCategory::kGatheredWeights] / 2, lower("prefetch_size")},
      {usage[MemoryCategory::kBuckets] / 2, lower("reduce_bucket_size")},
      {usage[MemoryCategory::kCopies], "gather or read fewer parameters at a time"},
      {usage[MemoryCategory::kSnapshots] / 2,
       "use more hosts, or remove " + layout.NameOf("snapshot_steps")},
      // These count for a third of what they save, because they cost time.
      {offloadable(layout.state_tier(), state) / 3, offload("offload_state", "1 or more")},
      {offloadable(layout.weight_tier(), stage == 3 ? shards : whole) / 3,
       offload("offload_weights", "3")}};
  return std::ranges::max(remedies, {}, &std::pair<int64_t, std::string>::first).second;
}

}  // namespace shardline
