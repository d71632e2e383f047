#include "comm/hosts/pipes.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/time/clock.h"
#include "comm/collective/route.h"
#include "comm/shm/shm_counter.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

constexpr uint32_t kRingBytes = 512 * 1024;
constexpr uint32_t kStepBytes = kRingBytes / 4;
// How long after the connection's deadline a piece that is under way is given up.
constexpr absl::Duration kLastResort = absl::Seconds(20);

}  // namespace

struct Pipes::Ring {
  ShmCounter written;
  ShmCounter read;
  std::array<char, kRingBytes> bytes;
};

absl::StatusOr<Pipes> Pipes::Open(Connection& connection) {
  const int64_t members = std::ssize(connection.topology().members());
  SHARDLINE_ASSIGN_OR_RETURN(
      Buffer memory,
      connection.team().file().Append(members * members * int64_t{sizeof(Ring)}, "messages"));
  return Pipes(connection, std::move(memory));
}

Pipes::Pipes(Connection& connection, Buffer memory)
    : connection_(&connection), memory_(std::move(memory)) {}

bool Pipes::Write(int rank, Piece piece, bool expected) const {
  return Move(rank, piece, /*writes=*/true, expected);
}

bool Pipes::Read(int rank, Piece piece, bool expected) const {
  return Move(rank, piece, /*writes=*/false, expected);
}

bool Pipes::Move(int rank, Piece piece, bool writes, bool expected) const {
  if (piece.empty()) return true;
  const Topology& topology = connection_->topology();
  if (topology.host_of(rank) == topology.host()) {
    return MoveThroughRing(topology.member_of(rank), piece, writes);
  }
  const std::array<Network::PeerPiece, 1> transfer = {{{rank, piece}}};
  const std::span<const Network::PeerPiece> one = transfer;
  const std::span<const Network::PeerPiece> none;
  const absl::Time limit = absl::Now() + absl::Seconds(connection_->timeout_s()) + kLastResort;
  Network& network = *connection_->network();
  const auto keep_waiting = [&] {
    if (expected && absl::Now() > limit) network.Disconnect();
    return true;
  };
  return !network.Transfer(kSideLane, writes ? one : none, writes ? none : one, keep_waiting)
              .has_value();
}

bool Pipes::MoveThroughRing(int member, Piece piece, bool writes) const {
  const size_t members = connection_->topology().members().size();
  const int own = connection_->topology().member();
  Ring& ring = memory_.as<Ring>()[writes ? own * members + member : member * members + own];
  ShmCounter& mine = writes ? ring.written : ring.read;
  ShmCounter& theirs = writes ? ring.read : ring.written;
  const uint32_t lead = writes ? kRingBytes : 0;  // How far this end may be ahead of the other.
  const ControlBlock& control_block = connection_->control_block();
  if (writes && control_block.IsGone(member)) return false;
  while (!piece.empty()) {
    const uint32_t position = mine.value();
    const uint32_t needed = position - lead + 1;
    while (!theirs.Spin(needed, control_block.spin_time() / 10) && !theirs.Nap(needed)) {
      if (connection_->closed() || !connection_->status().ok()) return false;
      if (control_block.IsGone(member) && !theirs.Reached(needed)) return false;
    }
    const Piece step = Window(piece, 0,
                              std::min({theirs.value() + lead - position, kStepBytes,
                                        kRingBytes - position % kRingBytes}));
    const Piece shared = Piece(ring.bytes).subspan(position % kRingBytes, step.size());
    Copy(writes ? step : shared, writes ? shared : step);
    mine.Add(step.size());
    mine.Wake();
    piece = piece.subspan(step.size());
  }
  return true;
}

}  // namespace shardline
