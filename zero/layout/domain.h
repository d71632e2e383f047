#ifndef SHARDLINE_ZERO_LAYOUT_DOMAIN_H_
#define SHARDLINE_ZERO_LAYOUT_DOMAIN_H_

#include <vector>

#include "absl/status/status.h"
#include "zero/layout/options.pb.h"

namespace shardline {

// How the data ranks share some of the parameters, as one rank sees it.
//
// The ranks that have the same values form shard groups. Each group cuts the parameters into
// shards and reduces their gradients by itself. The ranks that own the same shard in different
// groups are its replicas, and average it once in a window.
//
// With 4 data ranks and a shard size of 2, the groups of domain 0 are {0, 1} and {2, 3}, and the
// replicas {0, 2} and {1, 3}. If even and odd ranks have different experts, then each rank is a
// group of the experts' domain by itself, and the replicas are the same.
struct Domain {
  // This rank's place in its shard group, and the size of that.
  int rank = 0;
  int ranks = 1;
  // The same, except at stage 0. That has one shard, which every rank owns.
  int owner = 0;
  int owners = 1;
  // This rank's place among the replicas of its shard, and their number.
  int replica = 0;
  int replicas = 1;
  // How many times as wide as the first domain's its rounds may be. With fewer owners a round has
  // fewer rows, and should still fill a bucket.
  int widening = 1;

  // For each data rank, a number that it has in common with its shard group, and one that it has in
  // common with its replicas.
  std::vector<int> shard_colors;
  std::vector<int> replica_colors;
};

// Returns InvalidArgument unless the mesh of `options` fits `data_ranks` and the other options.
absl::Status CheckMesh(const EngineOptions& options, int data_ranks);

// Domain 0, which is that of all data ranks, and then those of the mesh, which must fit.
std::vector<Domain> MakeDomains(const EngineOptions& options, int rank, int data_ranks);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_DOMAIN_H_
