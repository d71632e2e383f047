#include "zero/gradients/host_relay.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "core/base/math.h"
#include "core/kernels/jobs.h"

namespace shardline {
namespace {

// What the host's `member` relays, of `total` elements.
BucketRange RelayedBy(const std::vector<int>& host, int64_t member, int64_t total) {
  const int64_t span = RoundUp(CeilDiv(total, std::ssize(host)), kBlockElements);
  return BucketRange{member * span, (member + 1) * span}.Within({0, total});
}

// The memory of `part`, in an array that holds `whole`.
Piece PieceOf(Elements array, BucketRange whole, BucketRange part) {
  if (part.size() == 0) return {};
  return {static_cast<char*>((array + (part.begin - whole.begin)).data),
          static_cast<size_t>(BytesOf(array.dtype, part.size()))};
}

}  // namespace

bool HasHostRelay(const Subgroup& group) {
  const int64_t hosts = std::ssize(group.hosts);
  return hosts > 1 && hosts < group.reduce->size();
}

const std::vector<int>& OwnHost(const Subgroup& group) {
  return *std::ranges::find_if(group.hosts, [&](const std::vector<int>& host) {
    return std::ranges::binary_search(host, group.reduce->rank());
  });
}

ReduceStrategy::Rows RelayThroughHosts(const Context& context, const Subgroup& group,
                                       Elements packed, char* room, int64_t share,
                                       const std::string& label, DType between,
                                       RoundSums round_sums) {
  const std::vector<std::vector<int>>& hosts = group.hosts;
  const int rank = group.reduce->rank();
  const int ranks = group.reduce->size();
  const BucketRange all = {0, ranks * share};
  const auto owned_by = [&](int64_t owner) {
    return BucketRange{owner * share, (owner + 1) * share};
  };
  const std::vector<int>& home = OwnHost(group);
  const BucketRange relayed =
      RelayedBy(home, std::ranges::find(home, rank) - home.begin(), all.end);
  const auto exchange = [&](const char* where, DType dtype) {
    return Collective{.kind = Collective::Kind::kAllToAll,
                      .label = label + where,
                      .bytes = BytesOf(dtype, share),
                      .sends = std::vector<Piece>(ranks),
                      .receives = std::vector<Piece>(ranks)};
  };

  const Elements first = {room, packed.dtype};
  Collective within = exchange(" within each host", packed.dtype);
  for (int member = 0; member < std::ssize(home); ++member) {
    within.sends[home[member]] = PieceOf(packed, all, RelayedBy(home, member, all.end));
    within.receives[home[member]] = PieceOf(first + member * relayed.size(), relayed, relayed);
  }
  group.reduce->Launch(context.reduce, std::move(within));

  const auto divisor = static_cast<float>(
      std::bit_ceil(std::ranges::max_element(hosts, {}, &std::vector<int>::size)->size()));
  context.kernels.Sum(context.reduce, {{.first_row = first,
                                        .row_stride = relayed.size(),
                                        .rows = static_cast<int>(home.size()),
                                        .to = {packed.data},
                                        .count = relayed.size(),
                                        .scale = 1 / divisor}});
  const Elements rounded = {room, between};
  context.kernels.Convert(context.reduce, round_sums(relayed, {packed.data}, rounded));

  const Elements rows = rounded + all.end;
  Collective onward = exchange(" between the hosts", between);
  for (int host = 0; host < std::ssize(hosts); ++host) {
    for (int member = 0; member < std::ssize(hosts[host]); ++member) {
      const int peer = hosts[host][member];
      const BucketRange theirs = RelayedBy(hosts[host], member, all.end);
      onward.sends[peer] = PieceOf(rounded, relayed, relayed.Within(owned_by(peer)));
      onward.receives[peer] =
          PieceOf(rows + host * share, owned_by(rank), theirs.Within(owned_by(rank)));
    }
  }
  group.reduce->Launch(context.reduce, std::move(onward));
  return {rows, share, static_cast<int>(hosts.size()), divisor};
}

}  // namespace shardline
