#ifndef SHARDLINE_TOOLS_CLI_COMMANDS_H_
#define SHARDLINE_TOOLS_CLI_COMMANDS_H_

// The commands that main.cc offers. Each has a source file of its own.

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "tools/cli/report.h"

namespace shardline::cli {

struct AioOptions {
  std::string directory = ".";
  int64_t bytes = int64_t{1} << 30;
};

absl::StatusOr<Report> BenchAio(const AioOptions& options, const std::string& profile);

struct CommOptions {
  int ranks = 2;
  int64_t max_bytes = int64_t{64} << 20;
};

absl::StatusOr<Report> BenchComm(const CommOptions& options, const std::string& profile);

struct OptimizerOptions {
  int64_t elements = 50'000'000;
  int ranks = 1;
  std::optional<int> gpu;
  std::string driver = "libcuda.so.1";
};

absl::StatusOr<Report> BenchOptimizer(const OptimizerOptions& options, const std::string& profile);

// `path` is a tag's directory, or one with `latest`.
absl::StatusOr<Report> InspectCheckpoint(const std::string& path);
absl::StatusOr<Report> VerifyCheckpoint(const std::string& path);

struct DoctorOptions {
  std::string directory = ".";
  std::string driver = "libcuda.so.1";
  std::string nccl = "libnccl.so.2";
};

// Tries what the machine offers. The exit code is 1 only if training could not work.
Report Doctor(const DoctorOptions& options);

}  // namespace shardline::cli

#endif  // SHARDLINE_TOOLS_CLI_COMMANDS_H_
