#include "core/base/cpu_count.h"

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <thread>

#include "core/base/cgroups.h"
#include "core/base/math.h"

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
  for (const auto& group : Cgroups("cpu", root)) cpus = CapByQuota(cpus, group);
  return static_cast<int>(cpus);
}

}  // namespace shardline
