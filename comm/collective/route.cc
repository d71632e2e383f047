#include "comm/collective/route.h"

#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;
using Pieces = Route::Pieces;

Piece PieceAt(const void* start, int64_t bytes) {
  return {static_cast<char*>(const_cast<void*>(start)), static_cast<size_t>(bytes)};
}

Pieces OnlyFor(int rank, Piece piece, int ranks) {
  Pieces pieces(ranks);
  pieces[rank] = piece;
  return pieces;
}

Route Lay(const Collective& call, int rank, int ranks) {
  const Piece send = PieceAt(call.send, call.send == nullptr ? 0 : call.bytes);
  const Piece receive = PieceAt(call.receive, call.receive == nullptr ? 0 : call.bytes);
  const auto each = [&](const std::vector<Piece>& given, const void* start) {
    return given.empty() ? EvenPieces(start, call.bytes, ranks)
                         : Pieces(given.begin(), given.end());
  };
  const auto reduction = [&](Pieces sends, Piece result) {
    return Route{
        Route::Pattern::kReduce,   std::move(sends), Pieces(ranks, result), call.scalar, call.op,
        static_cast<double>(ranks)};
  };
  const auto exchange = [](Pieces sends, Pieces receives) {
    return Route{Route::Pattern::kExchange, std::move(sends), std::move(receives)};
  };
  const bool root = rank == call.root;
  switch (call.kind) {
    case Kind::kBarrier:
      break;
    case Kind::kBroadcast:
      return Route::Broadcast(receive, call.root, rank, ranks);
    case Kind::kAllGather:
      return Route::Multicast(send, each(call.receives, call.receive));
    case Kind::kAllToAll:
      return exchange(each(call.sends, call.send), each(call.receives, call.receive));
    case Kind::kReduceScatter:
      return reduction(each(call.sends, call.send), receive);
    case Kind::kAllReduce:
      return reduction(Pieces(ranks, receive), receive);
    case Kind::kReduce:
      return reduction(OnlyFor(call.root, receive, ranks), root ? receive : Piece());
    case Kind::kGather:
      return exchange(OnlyFor(call.root, send, ranks),
                      root ? each(call.receives, call.receive) : Pieces(ranks));
    case Kind::kScatter:
      return exchange(root ? each(call.sends, call.send) : Pieces(ranks),
                      OnlyFor(call.root, receive, ranks));
  }
  return Route::Nothing(ranks);
}

}  // namespace

Route Route::Broadcast(Piece piece, int root, int rank, int ranks) {
  return Multicast(rank == root ? piece : Piece(), OnlyFor(root, piece, ranks));
}

absl::StatusOr<Route> RouteOf(const Collective& call, int rank, int ranks) {
  const auto refuse = [&](const auto&... reason) {
    return absl::InvalidArgumentError(absl::StrCat(Describe(call), ": ", reason...));
  };
  if (call.root < 0 || call.root >= ranks) return refuse("the group has ", ranks, " ranks");
  if (call.reduces() && !CanReduce(call.op, call.scalar)) return refuse("the type has no such op");
  for (const auto* given : {&call.sends, &call.receives}) {
    if (!given->empty() && std::ssize(*given) != ranks) {
      return refuse("there are ", given->size(), " pieces for ", ranks, " ranks");
    }
  }
  Route route = Lay(call, rank, ranks);
  if (route.sends[rank].size() != route.receives[rank].size()) {
    return refuse("this rank sends itself ",
                  DescribeElements(std::ssize(route.sends[rank]), call.scalar), " but expects ",
                  DescribeElements(std::ssize(route.receives[rank]), call.scalar));
  }
  return route;
}

Pieces EvenPieces(const void* start, int64_t bytes, int count) {
  Pieces pieces(count);
  for (int i = 0; i < count && start != nullptr; ++i) {
    pieces[i] = PieceAt(static_cast<const char*>(start) + i * bytes, bytes);
  }
  return pieces;
}

void Copy(Piece from, Piece to) {
  if (!to.empty() && from.data() != to.data()) std::memmove(to.data(), from.data(), to.size());
}

}  // namespace shardline
