#ifndef SHARDLINE_TOOLS_CLI_CHECKPOINT_H_
#define SHARDLINE_TOOLS_CLI_CHECKPOINT_H_

#include <string>

#include "absl/status/statusor.h"
#include "tools/cli/report.h"

namespace shardline::cli {

// `path` is a tag's directory, or one with `latest`.
absl::StatusOr<Report> InspectCheckpoint(const std::string& path);
absl::StatusOr<Report> VerifyCheckpoint(const std::string& path);

}  // namespace shardline::cli

#endif  // SHARDLINE_TOOLS_CLI_CHECKPOINT_H_
