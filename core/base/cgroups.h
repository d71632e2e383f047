#ifndef SHARDLINE_CORE_BASE_CGROUPS_H_
#define SHARDLINE_CORE_BASE_CGROUPS_H_

#include <filesystem>
#include <string_view>
#include <vector>

namespace shardline {

// The directories of this process's cgroup (version 1 or 2) for `controller`, and of that group's
// ancestors. The limits of each apply. `root` is for tests.
std::vector<std::filesystem::path> Cgroups(std::string_view controller,
                                           const std::filesystem::path& root);

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_CGROUPS_H_
