#include "zero/layout/domain.h"

#include <algorithm>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"

namespace shardline {
namespace {

// Stage 0 shards nothing, so all its ranks reduce together.
int ShardSize(const EngineOptions& options, int data_ranks) {
  const int size = options.mesh().shard_size();
  return size == 0 || options.stage() == 0 ? data_ranks : size;
}

// The place of `rank` among those of its color, and their number.
std::pair<int, int> PlaceAmong(const std::vector<int>& colors, int rank) {
  return {std::count(colors.begin(), colors.begin() + rank, colors[rank]),
          std::ranges::count(colors, colors[rank])};
}

// Each color is the first rank that has it.
Domain MakeDomain(const EngineOptions& options, std::span<const int> pieces, int rank) {
  const int shard_size = ShardSize(options, static_cast<int>(pieces.size()));
  Domain domain;
  std::map<std::pair<int, int>, int> groups;
  std::map<std::pair<int, int>, int> shards;
  std::map<int, int> members;
  for (int other = 0; other < std::ssize(pieces); ++other) {
    const int group = groups.try_emplace({pieces[other], other / shard_size}, other).first->second;
    domain.shard_colors.push_back(group);
    domain.replica_colors.push_back(
        shards.try_emplace({pieces[other], members[group]++}, other).first->second);
  }
  std::tie(domain.rank, domain.ranks) = PlaceAmong(domain.shard_colors, rank);
  std::tie(domain.replica, domain.replicas) = PlaceAmong(domain.replica_colors, rank);
  domain.owner = options.stage() == 0 ? 0 : domain.rank;
  domain.owners = options.stage() == 0 ? 1 : domain.ranks;
  return domain;
}

bool AreEquallyMany(const std::vector<int>& colors) {
  std::map<int, int> counts;
  for (const int color : colors) ++counts[color];
  return std::ranges::all_of(
      counts, [&](const auto& count) { return count.second == counts.begin()->second; });
}

template <typename... Text>
absl::Status Invalid(const Text&... text) {
  return absl::InvalidArgumentError(absl::StrCat(text...));
}

}  // namespace

absl::Status CheckMesh(const EngineOptions& options, int data_ranks) {
  const MeshOptions& mesh = options.mesh();
  for (const auto& [name, size] : {std::pair("shard_size", mesh.shard_size()),
                                   std::pair("secondary_size", mesh.secondary_size()),
                                   std::pair("summed_ranks", mesh.summed_ranks())}) {
    if (size == 0 || (size > 0 && data_ranks % size == 0)) continue;
    return Invalid(name, " is ", size, ", which does not divide the ", data_ranks, " data rank(s)");
  }
  const bool has_replicas = ShardSize(options, data_ranks) < data_ranks;
  if (has_replicas && mesh.secondary_size() > 1) {
    return Invalid("secondary_size needs state that is sharded over all ranks, and no shard_size");
  }
  if (options.reproducible() && (has_replicas || mesh.domains_size() > 0)) {
    return Invalid("reproducible needs one order of all ranks' gradients, so it cannot have ",
                   has_replicas ? "a shard_size" : "experts on different ranks");
  }
  for (const ParamSpec& param : options.params()) {
    if (param.domain() >= 0 && param.domain() <= mesh.domains_size()) continue;
    return Invalid("'", param.name(), "' is in domain ", param.domain(), ", which the mesh lacks");
  }
  for (const MeshOptions::Domain& given : mesh.domains()) {
    if (given.pieces_size() != data_ranks) return Invalid("a domain needs a piece for each rank");
    const Domain domain = MakeDomain(options, given.pieces(), 0);
    if (AreEquallyMany(domain.shard_colors) && AreEquallyMany(domain.replica_colors)) continue;
    return Invalid("shard groups of ", ShardSize(options, data_ranks),
                   " ranks do not have equally many ranks with each set of experts");
  }
  return absl::OkStatus();
}

std::vector<Domain> MakeDomains(const EngineOptions& options, int rank, int data_ranks) {
  std::vector<Domain> domains = {MakeDomain(options, std::vector<int>(data_ranks), rank)};
  for (const MeshOptions::Domain& given : options.mesh().domains()) {
    domains.push_back(MakeDomain(options, given.pieces(), rank));
    domains.back().widening = domains.front().owners / domains.back().owners;
  }
  return domains;
}

}  // namespace shardline
