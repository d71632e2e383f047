#ifndef SHARDLINE_CORE_BASE_NUMA_H_
#define SHARDLINE_CORE_BASE_NUMA_H_

#include <cstdint>
#include <filesystem>
#include <vector>

namespace shardline {

// Asks that the pages of a mapping that are touched from now on come from NUMA node `node`, or from
// others once that is full. It is only a hint. `data` must be the start of a page.
void PreferNode(void* data, int64_t bytes, int node);

// The processors of `node` on which this thread may run. It is empty if the node is unknown.
std::vector<int> UsableCpusOfNode(int node, const std::filesystem::path& root = "/");

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_NUMA_H_
