#include "zero/tiers/host_place.h"

#include <sched.h>

#include <iterator>

#include "absl/cleanup/cleanup.h"
#include "core/base/numa.h"

namespace shardline {

HostPlace::HostPlace(std::optional<int> node, int threads, const std::filesystem::path& root) {
  if (node.has_value()) cpus_ = UsableCpusOfNode(*node, root);
  if (std::ssize(cpus_) >= threads) node_ = node;
}

// A new thread inherits the affinity of the one that starts it.
void HostPlace::StartThreads(absl::FunctionRef<void()> body) const {
  cpu_set_t before;
  if (!node_.has_value() || sched_getaffinity(0, sizeof(before), &before) != 0) return body();
  cpu_set_t near;
  CPU_ZERO(&near);
  for (const int cpu : cpus_) CPU_SET(cpu, &near);
  sched_setaffinity(0, sizeof(near), &near);  // If it fails, the threads only run elsewhere too.
  const absl::Cleanup restore = [&] { sched_setaffinity(0, sizeof(before), &before); };
  body();
}

void HostPlace::Place(const Buffer& mapping) const {
  if (node_.has_value()) PreferNode(mapping.data(), mapping.size(), *node_);
}

}  // namespace shardline
