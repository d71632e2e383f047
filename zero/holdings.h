#ifndef SHARDLINE_ZERO_HOLDINGS_H_
#define SHARDLINE_ZERO_HOLDINGS_H_

#include <array>
#include <cstdint>
#include <numeric>
#include <string>

#include "zero/layout.h"

namespace shardline {

// What memory is for.
enum class Holding : uint8_t {
  kWholeWeights,
  kWeightShards,
  kGatheredWeights,
  kCopies,  // Whole values that the caller has asked for.
  kGradientShards,
  kWholeGradients,
  kOptimizerState,
  kBuckets,
  kActivations,
  kStaging,  // For what is on its way between tiers.
};

// The bytes of each holding in one memory.
class Holdings {
 public:
  static constexpr size_t kCount = static_cast<size_t>(Holding::kStaging) + 1;

  int64_t& operator[](Holding holding) { return bytes_[static_cast<size_t>(holding)]; }
  int64_t operator[](Holding holding) const { return bytes_[static_cast<size_t>(holding)]; }
  int64_t total() const { return std::accumulate(bytes_.begin(), bytes_.end(), int64_t{0}); }

  // As in "whole weights".
  static const char* Name(Holding holding);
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

// The setting that would save the most of `holdings`, which are in `memory`.
const char* BestRemedy(const Layout& layout, const Holdings& holdings, Memory memory);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_HOLDINGS_H_
