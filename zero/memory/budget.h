#ifndef SHARDLINE_ZERO_MEMORY_BUDGET_H_
#define SHARDLINE_ZERO_MEMORY_BUDGET_H_

#include <cstdint>
#include <limits>
#include <string>

#include "absl/status/statusor.h"
#include "comm/collective/channel.h"
#include "core/device/device.h"
#include "zero/layout/layout.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/sizes.h"
#include "zero/memory/memory_usage.h"

namespace shardline {

struct Limit {
  int64_t bytes = std::numeric_limits<int64_t>::max();
  std::string source;  // For errors.
};

using Budget = PerMemory<Limit>;

// By how many bytes the two memories together are over their limits.
int64_t Excess(const PerMemory<MemoryUsage>& needed, const Budget& budget);

// Collective. An engine that offloads, and is given no budget for the host, gets the smallest share
// that any rank has of its host's memory. On a CPU the host's budget comes before the device's.
absl::StatusOr<Budget> AgreeOnBudget(const EngineOptions& options, const Layout& layout,
                                     const Device& device, Channel& control);

// The sizes that the options and the device prefer, shrunk until the footprint is within `budget`
// or they are the smallest. `on_host` says that the device is the host.
Sizes ShrinkSizes(const EngineOptions& options, const Layout& layout, bool on_host,
                  const Budget& budget);
// The same, or an error that gives the budget that the smallest need.
absl::StatusOr<Sizes> FitSizes(const EngineOptions& options, const Layout& layout, bool on_host,
                               const Budget& budget);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_MEMORY_BUDGET_H_
