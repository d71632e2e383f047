#ifndef SHARDLINE_TOOLS_CLI_PROFILE_H_
#define SHARDLINE_TOOLS_CLI_PROFILE_H_

#include <string>

#include "absl/status/statusor.h"
#include "tools/cli/report.h"

namespace shardline::cli {

// The file of measurements that `shardline plan --hardware` reads.
class Profile {
 public:
  // A file that is missing starts from the CPU's figures or, with `on_gpu`, from a preset's.
  static absl::StatusOr<Profile> Open(const std::string& path, bool on_gpu);

  // Whether it describes training on the CPU.
  bool on_host() const;
  // Replaces these fields in the file, and says so in the report.
  absl::Status Update(const Json& fields, Report& report);

 private:
  Profile(std::string path, Json fields) : path_(std::move(path)), fields_(std::move(fields)) {}

  std::string path_;
  Json fields_;
};

}  // namespace shardline::cli

#endif  // SHARDLINE_TOOLS_CLI_PROFILE_H_
