#ifndef SHARDLINE_ZERO_TIERS_HOST_PLACE_H_
#define SHARDLINE_ZERO_TIERS_HOST_PLACE_H_

#include <filesystem>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/device/buffer.h"

namespace shardline {

// Where on the host a rank keeps its offloaded state, and runs the threads that update it.
class HostPlace {
 public:
  // Anywhere. A page then comes from the node of the thread that first touches it.
  HostPlace() = default;
  // The NUMA node `node`, if this thread may use a processor there for each of `threads`. Otherwise
  // anywhere, because the update would lose more with the other nodes' processors and memory than
  // it gains. `root` is for tests.
  HostPlace(std::optional<int> node, int threads, const std::filesystem::path& root = "/");

  // Calls `body`. The threads that it starts stay in this place, and the calling one does not.
  void StartThreads(absl::FunctionRef<void()> body) const;
  // For a mapping whose pages have not been touched.
  void Place(const Buffer& mapping) const;

 private:
  std::optional<int> node_;
  std::vector<int> cpus_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_TIERS_HOST_PLACE_H_
