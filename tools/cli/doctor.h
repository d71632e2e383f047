#ifndef SHARDLINE_TOOLS_CLI_DOCTOR_H_
#define SHARDLINE_TOOLS_CLI_DOCTOR_H_

#include <string>

#include "absl/status/statusor.h"
#include "tools/cli/report.h"

namespace shardline::cli {

struct DoctorOptions {
  std::string directory = ".";
  std::string driver = "libcuda.so.1";
  std::string nccl = "libnccl.so.2";
};

// Tries what the machine offers. The exit code is 1 only if training could not work.
Report Doctor(const DoctorOptions& options);

}  // namespace shardline::cli

#endif  // SHARDLINE_TOOLS_CLI_DOCTOR_H_
