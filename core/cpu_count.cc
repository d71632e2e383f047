#include "core/cpu_count.h"

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "core/math.h"

namespace shardline {
namespace {

int64_t AffinityCpus() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
  return std::max(1U, std::thread::hardware_concurrency());
}

int64_t CapByQuota(int64_t cpus, const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::min(cpus, CeilDiv(quota, period)) : cpus;
}

}  // namespace

int UsableCpus(const std::filesystem::path& root) {
  int64_t cpus = AffinityCpus();
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // "id:controllers:path", with no controllers in version 2.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || !(fields[1].empty() || absl::StrContains(fields[1], "cpu"))) continue;
    std::filesystem::path group = root / "sys/fs/cgroup" / fields[1];
    cpus = CapByQuota(cpus, group);
    for (const auto& name : std::filesystem::path(fields[2]).relative_path()) {
      cpus = CapByQuota(cpus, group /= name);
    }
  }
  return static_cast<int>(cpus);
}

}  // namespace shardline
