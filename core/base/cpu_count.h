#ifndef SHARDLINE_CORE_BASE_CPU_COUNT_H_
#define SHARDLINE_CORE_BASE_CPU_COUNT_H_

#include <filesystem>

namespace shardline {

// The processors that this process can keep busy: those in its affinity mask, capped by the
// quotas of its cgroup (version 1 or 2) and that group's ancestors. `root` is for tests.
int UsableCpus(const std::filesystem::path& root = "/");

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_CPU_COUNT_H_
