#ifndef SHARDLINE_TOOLS_CLI_BENCH_OPTIMIZER_H_
#define SHARDLINE_TOOLS_CLI_BENCH_OPTIMIZER_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "tools/cli/report.h"

namespace shardline::cli {

struct OptimizerOptions {
  int64_t elements = 50'000'000;
  int ranks = 1;
  std::optional<int> gpu;
  std::string driver = "libcuda.so.1";
};

absl::StatusOr<Report> BenchOptimizer(const OptimizerOptions& options, const std::string& profile);

}  // namespace shardline::cli

#endif  // SHARDLINE_TOOLS_CLI_BENCH_OPTIMIZER_H_
