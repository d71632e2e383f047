#include <algorithm>
#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "comm/health/deadline.h"
#include "comm/hosts/checked_channel.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/cpu/vector_ops.h"

namespace shardline {
namespace {

using PeerPieces = std::vector<Network::PeerPiece>;
using Pattern = Route::Pattern;

constexpr int kNobody = -1;
// The longest piece of a multicast that goes through the hosts' first members.
constexpr int64_t kSmallPieceBytes = int64_t{8} * 1024;
// An exchange goes through relays, at the price of a copy, if that saves more connections than
// this.
constexpr int kMostSpareConnections = 64;

template <typename T>
Piece PieceOf(std::span<T> values) {
  return {reinterpret_cast<char*>(values.data()), values.size_bytes()};
}

// In an *assignment*, each member of this host is the relay of one rank, or of nobody. The
// assignments cover all ranks, and the first is that of the members themselves.
std::vector<std::vector<int>> Assignments(const Topology& topology) {
  std::vector<std::vector<int>> assignments;
  const size_t members = topology.members().size();
  for (int distance = 0; distance < topology.hosts(); ++distance) {
    for (const int rank : topology.members((topology.host() + distance) % topology.hosts())) {
      const size_t relay = topology.member_of(rank) % members;
      if (relay == 0) assignments.emplace_back(members, kNobody);
      assignments.back()[relay] = rank;
    }
  }
  return assignments;
}

size_t MostMembers(const Topology& topology) {
  size_t members = 1;
  for (int host = 0; host < topology.hosts(); ++host) {
    members = std::max(members, topology.members(host).size());
  }
  return members;
}

// A host's sum could overflow fp16 where the average does not. So hosts first divide by this
// power of two, which is exact.
double Headroom(const Route& route, const Topology& topology) {
  if (route.op != ReduceOp::kAverage || route.scalar != Scalar::kFloat16) return 1;
  return static_cast<double>(std::bit_ceil(MostMembers(topology)));
}

// Each rank has a *relay* on every host, so that all members share the work on the network.
// 1. If there is a digest, each host merges its members'. The hosts' first members gather those,
//    and each tells its host the result. So all ranks stop together, before any data has moved.
// 2. The data moves by the route's pattern:
//    - An exchange goes straight to ranks on other hosts, and through shared memory to the rest. In
//      a large group it goes to the sender's relays, so that a rank has one peer on each host.
//    - In a multicast, each rank sends its piece to its relays, who pass it on within their hosts.
//      Small pieces travel as the digests do, in one message for each doubling of the hosts.
//    - In a reduction, a rank's relays reduce their hosts' pieces for it and send it the results.
//      It reduces those in the order of the hosts, so that the bits do not depend on timing.
// 3. Every route ends with a barrier of the host. A member that is gone during a transfer has
//    therefore not left in good order.
class HostsTransport final : public LaneTransport {
 public:
  HostsTransport(Connection& connection, const Team& team, std::unique_ptr<LaneTransport> local)
      : connection_(connection),
        topology_(team.topology()),
        tag_(team.tag()),
        members_(static_cast<int>(topology_.members().size())),
        assignments_(Assignments(topology_)),
        share_bytes_(RoundUp(
            std::max(connection.slot_bytes() * 8 / topology_.hosts(), connection.slot_bytes() / 4),
            64)),
        relays_exchanges_(topology_.size() - topology_.hosts() > kMostSpareConnections),
        local_(std::move(local)),
        combine_(SupportedVectorOps().front().combine) {}

  int64_t small_bytes() const override { return 256 * 1024 / topology_.size(); }
  int64_t share_bytes() const override { return share_bytes_; }

  absl::StatusOr<bool> Transfer(const Route& route, const CallDigest* digest,
                                const Wait& wait) override {
    if (digest != nullptr) {
      SHARDLINE_ASSIGN_OR_RETURN(const CallDigest all, MergeDigests(*digest, wait));
      if (!all.agreed()) return false;
    }
    SHARDLINE_RETURN_IF_ERROR(route.pattern == Pattern::kMulticast ? Multicast(route, wait)
                              : route.pattern == Pattern::kReduce  ? Reduce(route, wait)
                                                                   : Exchange(route, wait));
    return true;
  }

 private:
  void Add(PeerPieces& list, int rank, Piece piece) const {
    if (!piece.empty()) list.push_back({topology_.connection_rank(rank), piece, tag_});
  }

  absl::Status Locally(const Route& route, const Wait& wait) const {
    return local_->Transfer(route, nullptr, wait).status();
  }

  // Any failure disconnects the network before it returns, so that no piece moves afterwards.
  absl::Status Remotely(const PeerPieces& sends, const PeerPieces& receives, const Wait& wait) {
    if (sends.empty() && receives.empty()) return absl::OkStatus();
    absl::Status status;
    Deadline deadline(connection_.journal(), wait.timeout_s);
    const std::optional<int> lost =
        connection_.network()->Transfer(CarrierOf(wait.lane), sends, receives, [&] {
          status = Inspect(wait, deadline.HasPassed());
          return status.ok();
        });
    if (!lost.has_value()) return absl::OkStatus();
    return connection_.Fail(status.ok() ? connection_.LossOf(*lost, wait) : status);
  }

  absl::Status Inspect(const Wait& wait, bool late) const {
    SHARDLINE_RETURN_IF_ERROR(connection_.status());
    const ControlBlock& control_block = connection_.control_block();
    for (const int member : topology_.members()) {
      const int rank = topology_.connection_rank(member);
      if (control_block.RankIsGone(rank)) return control_block.ExitOf(rank, wait);
    }
    return late ? ToStatus(control_block.FailureOfWait(Failure::TIMEOUT, wait)) : absl::OkStatus();
  }

  Route::Pieces Select(const Route::Pieces& pieces, const std::vector<int>& ranks) const {
    Route::Pieces selected;
    for (const int rank : ranks) selected.push_back(rank == kNobody ? Piece() : pieces[rank]);
    return selected;
  }

  static CallDigest Merged(std::span<const CallDigest> digests) {
    CallDigest all = digests.front();
    for (const CallDigest& digest : digests.subspan(1)) all.Merge(digest);
    return all;
  }

  const std::vector<int>& MembersAt(int distance) const {
    return topology_.members((topology_.host() + distance) % topology_.hosts());
  }

  // For the hosts' first members, who double what they know in each step. The block of the i-th
  // next host lies in `all` from start(i) to start(i + 1), and this host's is filled in.
  absl::Status GatherAmongHosts(Piece all, absl::FunctionRef<size_t(int)> start, const Wait& wait) {
    const int hosts = topology_.hosts();
    for (int known = 1; known < hosts; known *= 2) {
      const int count = std::min(known, hosts - known);
      PeerPieces sends;
      PeerPieces receives;
      Add(sends, MembersAt(hosts - known).front(), all.first(start(count)));
      Add(receives, MembersAt(known).front(),
          all.first(start(known + count)).subspan(start(known)));
      SHARDLINE_RETURN_IF_ERROR(Remotely(sends, receives, wait));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<CallDigest> MergeDigests(CallDigest own, const Wait& wait) {
    std::vector<CallDigest> digests(members_);
    const Piece piece = PieceOf(std::span(&own, 1));
    SHARDLINE_RETURN_IF_ERROR(Locally(
        Route::Multicast(piece, EvenPieces(digests.data(), sizeof(CallDigest), members_)), wait));
    if (topology_.member() == 0) {
      digests.assign(topology_.hosts(), Merged(digests));
      const auto start = [](int host) { return host * sizeof(CallDigest); };
      SHARDLINE_RETURN_IF_ERROR(GatherAmongHosts(PieceOf(std::span(digests)), start, wait));
      own = Merged(digests);
    }
    SHARDLINE_RETURN_IF_ERROR(
        Locally(Route::Broadcast(piece, 0, topology_.member(), members_), wait));
    return own;
  }

  absl::Status Exchange(const Route& route, const Wait& wait) {
    SHARDLINE_RETURN_IF_ERROR(relays_exchanges_ ? ExchangeThroughRelays(route, wait)
                                                : ExchangeDirectly(route, wait));
    return Locally({Pattern::kExchange, Select(route.sends, assignments_.front()),
                    Select(route.receives, assignments_.front())},
                   wait);
  }

  absl::Status ExchangeDirectly(const Route& route, const Wait& wait) {
    PeerPieces sends;
    PeerPieces receives;
    for (int distance = 1; distance < topology_.size(); ++distance) {
      const int peer = (topology_.rank() + distance) % topology_.size();
      if (topology_.host_of(peer) == topology_.host()) continue;
      Add(sends, peer, route.sends[peer]);
      Add(receives, peer, route.receives[peer]);
    }
    return Remotely(sends, receives, wait);
  }

  // 1. The members tell each other what they expect, since a relay must know the sizes.
  // 2. In turn i, each rank sends each of its relays the piece for the i-th member of that host.
  // 3. The relays pass the pieces on, an assignment at a time.
  absl::Status ExchangeThroughRelays(const Route& route, const Wait& wait) {
    const auto others = std::span(assignments_).subspan(1);
    std::vector<size_t> own;
    own.reserve(route.receives.size());
    for (const Piece piece : route.receives) own.push_back(piece.size());
    std::vector<size_t> sizes(own.size() * members_);
    const Piece told = PieceOf(std::span(own));
    SHARDLINE_RETURN_IF_ERROR(Locally(
        Route::Multicast(told, EvenPieces(sizes.data(), std::ssize(told), members_)), wait));
    const auto expected = [&](int member, int sender) {
      return sender == kNobody ? 0 : sizes[member * own.size() + sender];
    };

    std::vector<std::vector<char>> rooms;
    std::vector<Route::Pieces> relayed(others.size(), Route::Pieces(members_));
    for (size_t member = 0; member < MostMembers(topology_); ++member) {
      PeerPieces sends;
      PeerPieces receives;
      for (int host = 0; host < topology_.hosts(); ++host) {
        if (host == topology_.host() || member >= topology_.members(host).size()) continue;
        Add(sends, topology_.Relay(topology_.rank(), host),
            route.sends[topology_.members(host)[member]]);
      }
      for (size_t i = 0; i < others.size() && std::cmp_less(member, members_); ++i) {
        const int served = others[i][topology_.member()];
        relayed[i][member] = rooms.emplace_back(expected(static_cast<int>(member), served));
        Add(receives, served, relayed[i][member]);
      }
      SHARDLINE_RETURN_IF_ERROR(Remotely(sends, receives, wait));
    }

    for (size_t i = 0; i < others.size(); ++i) {
      size_t bytes = 0;
      for (int member = 0; member < members_; ++member) {
        for (const int sender : others[i]) bytes += expected(member, sender);
      }
      if (bytes == 0) continue;
      SHARDLINE_RETURN_IF_ERROR(
          Locally({Pattern::kExchange, relayed[i], Select(route.receives, others[i])}, wait));
    }
    return absl::OkStatus();
  }

  // The first member gets its host's pieces, gathers the other hosts', and passes all on at once.
  absl::Status MulticastSmall(const Route& route, const Wait& wait) {
    std::vector<size_t> starts = {0};
    for (int distance = 0; distance < topology_.hosts(); ++distance) {
      size_t end = starts.back();
      for (const int rank : MembersAt(distance)) end += route.receives[rank].size();
      starts.push_back(end);
    }
    std::vector<char> all(starts.back());
    Route::Pieces packed(topology_.size());
    char* room = all.data();
    for (int distance = 0; distance < topology_.hosts(); ++distance) {
      for (const int rank : MembersAt(distance)) {
        const size_t bytes = route.receives[rank].size();
        packed[rank] = {std::exchange(room, room + bytes), bytes};
      }
    }
    SHARDLINE_RETURN_IF_ERROR(Locally(
        Route::Multicast(route.sends[topology_.rank()], Select(packed, topology_.members())),
        wait));
    if (topology_.member() == 0) {
      SHARDLINE_RETURN_IF_ERROR(GatherAmongHosts(all, [&](int i) { return starts[i]; }, wait));
    }
    SHARDLINE_RETURN_IF_ERROR(Locally(
        Route::Broadcast(Piece(all).subspan(starts[1]), 0, topology_.member(), members_), wait));
    for (int rank = 0; rank < topology_.size(); ++rank) Copy(packed[rank], route.receives[rank]);
    return absl::OkStatus();
  }

  absl::Status Multicast(const Route& route, const Wait& wait) {
    if (std::ranges::all_of(route.receives,
                            [](Piece piece) { return std::ssize(piece) <= kSmallPieceBytes; })) {
      return MulticastSmall(route, wait);
    }
    const int rank = topology_.rank();
    Copy(route.sends[rank], route.receives[rank]);
    PeerPieces sends;
    PeerPieces receives;
    for (int host = 0; host < topology_.hosts(); ++host) {
      if (host != topology_.host()) Add(sends, topology_.Relay(rank, host), route.receives[rank]);
    }
    for (const std::vector<int>& assignment : assignments_) {
      const int served = assignment[topology_.member()];
      if (served != kNobody && served != rank) Add(receives, served, route.receives[served]);
    }
    SHARDLINE_RETURN_IF_ERROR(Remotely(sends, receives, wait));
    for (const std::vector<int>& assignment : assignments_) {
      const Route::Pieces pieces = Select(route.receives, assignment);
      SHARDLINE_RETURN_IF_ERROR(
          Locally(Route::Multicast(pieces[topology_.member()], pieces), wait));
    }
    return absl::OkStatus();
  }

  absl::Status Reduce(const Route& route, const Wait& wait) {
    int64_t longest = 0;
    for (const Piece piece : route.sends) longest = std::max(longest, std::ssize(piece));
    const int64_t stride = RoundUp(std::min(longest, share_bytes_), 64);
    for (int64_t offset = 0; offset < longest; offset += stride) {
      Route step = route;
      for (Piece& piece : step.sends) piece = Window(piece, offset, stride);
      const Piece result = Window(route.receives.front(), offset, stride);
      SHARDLINE_RETURN_IF_ERROR(ReduceStep(step, result, stride, wait));
    }
    return Locally(Route::Nothing(members_), wait);
  }

  absl::Status ReduceStep(const Route& route, Piece result, int64_t stride, const Wait& wait) {
    const double headroom = Headroom(route, topology_);
    const bool reduces_here = members_ > 1 || headroom > 1;
    const size_t rooms = topology_.hosts() + (reduces_here ? assignments_.size() : 0);
    scratch_.resize(std::max(scratch_.size(), rooms * stride));
    char* room = scratch_.data();
    const auto take = [&](size_t bytes) {
      return Piece(std::exchange(room, room + stride), bytes);
    };

    std::vector<const char*> rows(topology_.hosts());
    PeerPieces sends;
    for (const std::vector<int>& assignment : assignments_) {
      Route::Pieces pieces = Select(route.sends, assignment);
      Piece partial = pieces[topology_.member()];
      if (reduces_here) {
        partial = take(partial.size());
        const ReduceOp op =
            route.op == ReduceOp::kAverage && headroom == 1 ? ReduceOp::kSum : route.op;
        SHARDLINE_RETURN_IF_ERROR(
            Locally({Pattern::kReduce, std::move(pieces), Route::Pieces(members_, partial),
                     route.scalar, op, headroom},
                    wait));
      }
      const int served = assignment[topology_.member()];
      if (served == topology_.rank()) {
        rows[topology_.host()] = partial.data();
      } else {
        Add(sends, served, partial);
      }
    }
    PeerPieces receives;
    for (int host = 0; host < topology_.hosts(); ++host) {
      if (host == topology_.host()) continue;
      const Piece partial = take(result.size());
      rows[host] = partial.data();
      Add(receives, topology_.Relay(topology_.rank(), host), partial);
    }
    SHARDLINE_RETURN_IF_ERROR(Remotely(sends, receives, wait));
    combine_({route.scalar, route.op, rows, result.data(), std::ssize(result),
              route.divisor / headroom});
    return absl::OkStatus();
  }

  Connection& connection_;
  const Topology& topology_;
  const uint64_t tag_;
  const int members_;
  const std::vector<std::vector<int>> assignments_;
  const int64_t share_bytes_;
  const bool relays_exchanges_;
  const std::unique_ptr<LaneTransport> local_;
  std::vector<char> scratch_;
  void (*const combine_)(const CombineJob&);
};

}  // namespace

std::unique_ptr<LaneTransport> MakeHostsTransport(Connection& connection, const Team& team,
                                                  std::unique_ptr<LaneTransport> local) {
  return std::make_unique<HostsTransport>(connection, team, std::move(local));
}

}  // namespace shardline
