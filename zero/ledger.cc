#include "zero/ledger.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/math.h"

namespace shardline {
namespace {

// In the order of Holding.
constexpr std::array kNames = {"whole weights",   "weight shards",   "gathered weights",
                               "whole copies",    "gradient shards", "whole gradients",
                               "optimizer state", "buckets"};

std::string Size(int64_t bytes) {
  const double mib = static_cast<double>(bytes) / kMiB;
  if (mib < 0.1) return absl::StrCat(bytes, " bytes");
  return mib < 1024 ? absl::StrFormat("%.1f MiB", mib) : absl::StrFormat("%.2f GiB", mib / 1024);
}

// `bytes` gives what a holding needs.
const char* BestRemedy(const Layout& layout, absl::FunctionRef<int64_t(Holding)> bytes) {
  const auto saved_by_sharding = [&](int64_t whole) { return whole - whole / layout.world_size(); };
  const int64_t state = bytes(Holding::kGradientShards) + bytes(Holding::kOptimizerState);
  const int64_t weights = bytes(Holding::kWholeWeights);
  const int stage = layout.stage();
  const std::pair<int64_t, const char*> remedies[] = {
      {stage == 0 ? saved_by_sharding(state) : 0, "raise zero_optimization.stage to 1 or more"},
      {stage < 2 ? bytes(Holding::kWholeGradients) : 0, "raise zero_optimization.stage to 2 or 3"},
      {saved_by_sharding(weights),
       stage < 3 ? "raise zero_optimization.stage to 3"
                 : "lower zero_optimization.stage3_param_persistence_threshold"},
      {bytes(Holding::kGatheredWeights) / 2, "lower zero_optimization.stage3_prefetch_bucket_size"},
      {bytes(Holding::kBuckets) / 2, "lower zero_optimization.reduce_bucket_size"},
      {bytes(Holding::kCopies), "gather or read fewer parameters at a time"},
      // Last, and at half of what doubling them saves: a setting costs less than hardware.
      {(state + bytes(Holding::kWeightShards)) / 4,
       stage == 3 ? "use more ranks" : "use more ranks, with zero_optimization.stage at 3"}};
  return std::ranges::max(remedies, {}, &std::pair<int64_t, const char*>::first).second;
}

}  // namespace

absl::StatusOr<Buffer> Ledger::Allocate(Holding holding, int64_t bytes, std::string_view purpose) {
  return Allocate(holding, bytes, purpose, [&](int64_t size, std::string_view name) {
    return device_.Allocate(size, name);
  });
}

absl::StatusOr<Buffer> Ledger::Allocate(Holding holding, int64_t bytes, std::string_view purpose,
                                        Source source) {
  absl::StatusOr<Buffer> buffer = source(bytes, purpose);
  if (absl::IsResourceExhausted(buffer.status())) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "out of memory for ", Size(bytes), " of ", purpose, ". ", Describe(holding, bytes),
        "\nThe allocator said: ", buffer.status().message()));
  }
  if (!buffer.ok()) return buffer;
  const auto index = static_cast<size_t>(holding);
  (*held_)[index] += bytes;
  const auto free = [held = held_, index, memory = *buffer](void* /*data*/) {
    (*held)[index] -= memory.size();
  };
  return Buffer(buffer->data(), bytes, std::shared_ptr<void>(buffer->data(), free));
}

std::string Ledger::Describe(Holding wanted, int64_t wanted_bytes) const {
  static_assert(kNames.size() == kHoldings);
  int64_t total = 0;
  std::vector<std::string> parts;
  for (size_t i = 0; i < kHoldings; ++i) {
    const int64_t bytes = (*held_)[i];
    total += bytes;
    if (bytes > 0) parts.push_back(absl::StrCat(Size(bytes), " of ", kNames[i]));
  }
  const auto needed = [&](Holding holding) {
    return (*held_)[static_cast<size_t>(holding)] + (holding == wanted ? wanted_bytes : 0);
  };
  return absl::StrCat("On rank ", layout_.rank(), " Shardline holds ", Size(total),
                      parts.empty() ? "" : ": ", absl::StrJoin(parts, ", "), ". To hold less, ",
                      BestRemedy(layout_, needed), ".");
}

}  // namespace shardline
