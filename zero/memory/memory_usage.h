#ifndef SHARDLINE_ZERO_MEMORY_MEMORY_USAGE_H_
#define SHARDLINE_ZERO_MEMORY_MEMORY_USAGE_H_

#include <array>
#include <cstdint>
#include <numeric>
#include <string>

#include "zero/layout/layout.h"

namespace shardline {

// What memory is for.
enum class MemoryCategory : uint8_t {
  kWholeWeights,
  kWeightShards,
  kGatheredWeights,
  kCopies,  // Whole values that the caller has asked for.
  kGradientShards,
  kWholeGradients,
  kOptimizerState,
  kBuckets,
  kActivations,
  kSnapshots,
  kStaging,  // For what is on its way between tiers.
};

// The bytes of each category in one memory.
class MemoryUsage {
 public:
  static constexpr size_t kCount = static_cast<size_t>(MemoryCategory::kStaging) + 1;

  int64_t& operator[](MemoryCategory category) { return bytes_[static_cast<size_t>(category)]; }
  int64_t operator[](MemoryCategory category) const {
    return bytes_[static_cast<size_t>(category)];
  }
  int64_t total() const { return std::accumulate(bytes_.begin(), bytes_.end(), int64_t{0}); }

  // As in "whole weights".
  static const char* Name(MemoryCategory category);
  // As in "3.0 MiB: 1.0 MiB of whole weights, 2.0 MiB of buckets".
  std::string Describe() const;

 private:
  std::array<int64_t, kCount> bytes_ = {};
};

// A rank's two memories. A CPU has only one, which counts as the device's.
enum class Memory : uint8_t { kDevice, kHost };

template <typename T>
struct PerMemory {
  T device = {};
  T host = {};

  T& operator[](Memory memory) { return memory == Memory::kDevice ? device : host; }
  const T& operator[](Memory memory) const { return memory == Memory::kDevice ? device : host; }
};

// The setting that would save the most of `usage`, which are in `memory`.
std::string BestRemedy(const Layout& layout, const MemoryUsage& usage, Memory memory);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_MEMORY_MEMORY_USAGE_H_
