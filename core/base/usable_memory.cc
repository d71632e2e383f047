#include "core/base/usable_memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "core/base/cgroups.h"

namespace shardline {

int64_t UsableMemory(const std::filesystem::path& root) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::filesystem::path& group : Cgroups("memory", root)) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      if (int64_t limit = 0; std::ifstream(group / name) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

}  // namespace shardline
