#ifndef SHARDLINE_COMM_COLLECTIVE_TOPOLOGY_H_
#define SHARDLINE_COMM_COLLECTIVE_TOPOLOGY_H_

#include <map>
#include <vector>

#include "comm/collective/options.pb.h"

namespace shardline {

// Which ranks share a host. Hosts are numbered by their first ranks, and a host's *members* are
// numbered in the order of their ranks.
class Topology {
 public:
  // The options must be valid.
  explicit Topology(const ConnectionOptions& options);

  // That of the ranks whose entry in `colors` is this rank's. They are numbered in their order.
  Topology Narrow(const std::vector<int>& colors) const;

  // This rank, and the numbers of ranks and of hosts.
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(positions_.size()); }
  int hosts() const { return static_cast<int>(members_.size()); }

  // A rank's host, its index among that host's members, and the ranks of a host.
  int host_of(int rank) const { return positions_[rank].host; }
  int member_of(int rank) const { return positions_[rank].member; }
  const std::vector<int>& members(int host) const { return members_[host]; }
  // What errors call the rank.
  int job_rank(int rank) const { return positions_[rank].job_rank; }
  // Its number before any narrowing, by which the network and the control block know it.
  int connection_rank(int rank) const { return positions_[rank].connection_rank; }

  // The same for this rank.
  int host() const { return host_of(rank_); }
  int member() const { return member_of(rank_); }
  const std::vector<int>& members() const { return members(host()); }

  // The member of `host` through which `rank`'s data enters and leaves that host. On its own host,
  // that is itself.
  int Relay(int rank, int host) const {
    return members_[host][member_of(rank) % members_[host].size()];
  }

 private:
  struct RankPosition {
    int host;
    int member;
    int job_rank;
    int connection_rank;
  };

  Topology() = default;
  // Adds the next rank. `numbers` has the number of each host that has been given so far.
  void Add(int given_host, int job_rank, int connection_rank, std::map<int, int>& numbers);

  int rank_ = 0;
  std::vector<RankPosition> positions_;
  std::vector<std::vector<int>> members_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_TOPOLOGY_H_
