#include "core/base/numa.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

#include "absl/strings/str_cat.h"

namespace shardline {

void PreferNode(void* data, int64_t bytes, int node) {
  if (node < 0) return;
  std::vector<uint64_t> mask(node / 64 + 1);
  mask.back() = uint64_t{1} << (node % 64);
  // Linux reads one bit fewer than it is told.
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, mask.data(), 64 * mask.size() + 1, 0);
}

std::vector<int> UsableCpusOfNode(int node, const std::filesystem::path& root) {
  const auto directory = root / "sys/devices/system/node" / absl::StrCat("node", node);
  std::vector<int> cpus;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    std::error_code ignored;
    if (CPU_ISSET(cpu, &allowed) && exists(directory / absl::StrCat("cpu", cpu), ignored)) {
      cpus.push_back(cpu);
    }
  }
  return cpus;
}

}  // namespace shardline
