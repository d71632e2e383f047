#ifndef SHARDLINE_TOOLS_CLI_BENCH_AIO_H_
#define SHARDLINE_TOOLS_CLI_BENCH_AIO_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "tools/cli/report.h"

namespace shardline::cli {

struct AioOptions {
  std::string directory = ".";
  int64_t bytes = int64_t{1} << 30;
};

absl::StatusOr<Report> BenchAio(const AioOptions& options, const std::string& profile);

}  // namespace shardline::cli

#endif  // SHARDLINE_TOOLS_CLI_BENCH_AIO_H_
