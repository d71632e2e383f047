#include "comm/collective/topology.h"

#include <map>

namespace shardline {

Topology::Topology(const ConnectionOptions& options) : rank_(options.rank()) {
  std::map<int, int> numbers;
  for (int rank = 0; rank < options.size(); ++rank) {
    Add(options.hosts().empty() ? 0 : options.hosts(rank),
        options.job_ranks().empty() ? rank : options.job_ranks(rank), rank, numbers);
  }
}

Topology Topology::Narrow(const std::vector<int>& colors) const {
  Topology narrow;
  std::map<int, int> numbers;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == rank_) narrow.rank_ = narrow.size();
    if (colors[rank] == colors[rank_]) {
      narrow.Add(host_of(rank), job_rank(rank), connection_rank(rank), numbers);
    }
  }
  return narrow;
}

void Topology::Add(int given_host, int job_rank, int connection_rank, std::map<int, int>& numbers) {
  const int host = numbers.try_emplace(given_host, hosts()).first->second;
  if (host == hosts()) members_.emplace_back();
  const int member = static_cast<int>(members_[host].size());
  members_[host].push_back(size());
  positions_.push_back({host, member, job_rank, connection_rank});
}

}  // namespace shardline
