#ifndef SHARDLINE_TOOLS_CLI_BENCH_COMM_H_
#define SHARDLINE_TOOLS_CLI_BENCH_COMM_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "tools/cli/report.h"

namespace shardline::cli {

struct CommOptions {
  int ranks = 2;
  int64_t max_bytes = int64_t{64} << 20;
};

absl::StatusOr<Report> BenchComm(const CommOptions& options, const std::string& profile);

}  // namespace shardline::cli

#endif  // SHARDLINE_TOOLS_CLI_BENCH_COMM_H_
