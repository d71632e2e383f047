#include "core/base/cgroups.h"

#include <fstream>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace shardline {

std::vector<std::filesystem::path> Cgroups(std::string_view controller,
                                           const std::filesystem::path& root) {
  std::vector<std::filesystem::path> groups;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string line; std::getline(lines, line);) {
    // "id:controllers:path", with no controllers in version 2.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || !(fields[1].empty() || absl::StrContains(fields[1], controller))) {
      continue;
    }
    groups.push_back(root / "sys/fs/cgroup" / fields[1]);
    for (const auto& name : std::filesystem::path(fields[2]).relative_path()) {
      groups.push_back(groups.back() / name);
    }
  }
  return groups;
}

}  // namespace shardline
