#ifndef SHARDLINE_ZERO_LEDGER_H_
#define SHARDLINE_ZERO_LEDGER_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/buffer.h"
#include "core/device.h"
#include "zero/layout.h"

namespace shardline {

enum class Holding : uint8_t {
  kWholeWeights,
  kWeightShards,
  kGatheredWeights,
  kCopies,  // Whole values that the caller has asked for.
  kGradientShards,
  kWholeGradients,
  kOptimizerState,
  kBuckets,
};

// Allocates the engine's memory and knows what it holds, so that running out of it can be
// explained. Buffers may outlive it.
class Ledger {
 public:
  using Source = absl::FunctionRef<absl::StatusOr<Buffer>(int64_t bytes, std::string_view purpose)>;

  Ledger(const Layout& layout, Device& device) : layout_(layout), device_(device) {}

  // An error for lack of memory ends with Describe().
  absl::StatusOr<Buffer> Allocate(Holding holding, int64_t bytes, std::string_view purpose);
  // The same with another source than the device.
  absl::StatusOr<Buffer> Allocate(Holding holding, int64_t bytes, std::string_view purpose,
                                  Source source);

  // What is held, and the setting that would save the most.
  std::string Describe() const { return Describe(Holding::kBuckets, 0); }

 private:
  static constexpr size_t kHoldings = static_cast<size_t>(Holding::kBuckets) + 1;

  std::string Describe(Holding wanted, int64_t wanted_bytes) const;

  const Layout& layout_;
  Device& device_;
  const std::shared_ptr<std::array<std::atomic<int64_t>, kHoldings>> held_ =
      std::make_shared<std::array<std::atomic<int64_t>, kHoldings>>();
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LEDGER_H_
