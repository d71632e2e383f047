#include "zero/state/subgroups.h"

#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<Subgroups> Subgroups::Split(const Layout& layout, Group& group) {
  Subgroups subgroups;
  for (const Domain& domain : layout.domains()) {
    Subgroup& shards = subgroups.shards.emplace_back();
    Subgroup& replicas = subgroups.replicas.emplace_back();
    if (domain.ranks < layout.world_size()) {
      SHARDLINE_ASSIGN_OR_RETURN(shards, group.split(domain.shard_colors, SubgroupUse::kShards));
    }
    if (domain.replicas > 1) {
      SHARDLINE_ASSIGN_OR_RETURN(replicas,
                                 group.split(domain.replica_colors, SubgroupUse::kReplicas));
    }
  }
  if (layout.secondary_size() > 1) {
    std::vector<int> colors(layout.world_size());
    for (int rank = 0; rank < layout.world_size(); ++rank) {
      colors[rank] = rank / layout.secondary_size();
    }
    SHARDLINE_ASSIGN_OR_RETURN(subgroups.secondary, group.split(colors, SubgroupUse::kGathers));
  }
  return subgroups;
}

}  // namespace shardline
