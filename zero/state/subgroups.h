#ifndef SHARDLINE_ZERO_STATE_SUBGROUPS_H_
#define SHARDLINE_ZERO_STATE_SUBGROUPS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "comm/collective/group.h"
#include "zero/layout/layout.h"

namespace shardline {

// The subgroups of the data ranks that a layout needs. One that it does not need is empty.
struct Subgroups {
  // Collective.
  static absl::StatusOr<Subgroups> Split(const Layout& layout, Group& group);

  // This rank's shard group in `domain`, which may be all of `group`.
  const Subgroup& ShardGroup(int domain, const Group& group) const {
    return domain < std::ssize(shards) && shards[domain].gather != nullptr ? shards[domain] : group;
  }

  // For each domain.
  std::vector<Subgroup> shards;
  std::vector<Subgroup> replicas;
  // The ranks whose secondary shards make up a weight.
  Subgroup secondary;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_STATE_SUBGROUPS_H_
