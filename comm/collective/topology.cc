#include "comm/collective/topology.h"

#include <map>

namespace shardline {

Topology::Topology(const ConnectionOptions& options) : rank_(options.rank()) {
  std::map<int, int> numbers;
  for (int rank = 0; rank < options.size(); ++rank) {
    const int given = options.hosts().empty() ? 0 : options.hosts(rank);
    const int host = numbers.try_emplace(given, hosts()).first->second;
    if (host == hosts()) members_.emplace_back();
    positions_.push_back({host, static_cast<int>(members_[host].size()),
                          options.job_ranks().empty() ? rank : options.job_ranks(rank)});
    members_[host].push_back(rank);
  }
}

}  // namespace shardline
