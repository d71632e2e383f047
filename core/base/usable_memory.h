#ifndef SHARDLINE_CORE_BASE_USABLE_MEMORY_H_
#define SHARDLINE_CORE_BASE_USABLE_MEMORY_H_

#include <cstdint>
#include <filesystem>

namespace shardline {

// The host's memory in bytes, capped by the limits of this process's cgroups. `root` is for tests.
int64_t UsableMemory(const std::filesystem::path& root = "/");

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_USABLE_MEMORY_H_
