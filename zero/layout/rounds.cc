#include "zero/layout/rounds.h"

#include <algorithm>
#include <iterator>
#include <list>
#include <map>
#include <utility>

namespace shardline {

std::vector<Round> MakeRounds(const Layout& layout, std::span<const ParamId> order,
                              int64_t max_width, DType Param::* dtype) {
  std::list<Round> rounds;
  std::map<std::pair<DType, int>, std::list<Round>::iterator> open;
  for (const ParamId id : order) {
    const Param& param = layout[id];
    const int64_t most = max_width * layout.DomainOf(id).widening;
    if (param.shard_numel > most) {
      for (int64_t begin = 0; begin < param.shard_numel; begin += most) {
        const int64_t length = std::min(most, param.shard_numel - begin);
        rounds.push_back({param.*dtype, length, {{id, begin, length, 0}}, param.domain});
      }
      continue;
    }
    const std::pair kind(param.*dtype, param.domain);
    if (!open.contains(kind) || open[kind]->width + param.shard_numel > most) {
      open[kind] = rounds.insert(rounds.end(), {param.*dtype, 0, {}, param.domain});
    }
    const auto round = open[kind];
    round->segments.push_back({id, 0, param.shard_numel, round->width});
    round->width += param.shard_numel;
    rounds.splice(rounds.end(), rounds, round);
  }
  return {std::make_move_iterator(rounds.begin()), std::make_move_iterator(rounds.end())};
}

int64_t Filled(const Layout& layout, const Segment& segment, int owner) {
  return std::clamp<int64_t>(layout.Owned(segment.id, owner) - segment.begin, 0, segment.length);
}

std::string Describe(const Layout& layout, const Round& round) {
  std::vector<ParamId> ids;
  std::ranges::transform(round.segments, std::back_inserter(ids), &Segment::id);
  return Describe(layout, ids);
}

}  // namespace shardline
