#include "comm/shm/shm_transport.h"

#include <algorithm>
#include <utility>

#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/cpu/vector_ops.h"

namespace shardline {
namespace {

using Pattern = Route::Pattern;

constexpr int64_t kCacheLine = 64;

// Comes before each slot, and is read in the first turn of a route.
struct alignas(kCacheLine) SlotHeader {
  CallDigest digest;
  int64_t longest;  // Of the member's pieces.
};

// A route goes in turns, each of which moves as much as fits in a slot:
// 1. Every member copies what it sends into its own slot. In the first turn it adds its call's
//    digest, so that the comparison needs no barrier of its own, and the size of its longest piece.
// 2. All pass a barrier.
// 3. In the first turn each merges the headers. If the digests disagree, all stop before any buffer
//    has changed. Otherwise the longest piece tells all how many turns follow.
// 4. Every member copies or reduces what it receives from the others' slots.
//
// Turns alternate between two sets of slots. A member writes a set again only after the next turn's
// barrier, which says that everyone has finished reading it.
//
// A slot has a part for each other member. A multicast needs only one, and uses the whole slot.
class ShmTransport final : public LaneTransport {
 public:
  static int64_t PartBytes(int members, int64_t slot_bytes) {
    return RoundUp(CeilDiv(slot_bytes, std::max(members - 1, 1)), kCacheLine);
  }
  static int64_t Pitch(int members, int64_t part_bytes) {
    return int64_t{sizeof(SlotHeader)} + (members - 1) * part_bytes;
  }

  ShmTransport(Team& team, int member, int members, int64_t part_bytes, Buffer staging)
      : team_(team),
        own_(member),
        size_(members),
        part_bytes_(part_bytes),
        staging_(std::move(staging)),
        combine_(SupportedVectorOps().front().combine) {}

  int64_t small_bytes() const override { return 32 * 1024 / std::max(size_ - 1, 1); }
  int64_t share_bytes() const override { return part_bytes_; }

  absl::StatusOr<bool> Transfer(const Route& route, const CallDigest* digest,
                                const Wait& wait) override {
    int64_t longest = 0;
    for (const Piece piece : route.sends) longest = std::max(longest, std::ssize(piece));
    const int64_t stride =
        size_ == 1 ? longest : part_bytes_ * (route.pattern == Pattern::kMulticast ? size_ - 1 : 1);
    int64_t offset = 0;
    do {
      turn_ ^= 1;
      if (offset == 0) header(own_) = {digest == nullptr ? CallDigest() : *digest, longest};
      Write(route, offset, stride);
      SHARDLINE_RETURN_IF_ERROR(team_.Barrier(wait));
      if (offset == 0 && !ReadHeaders(longest)) return false;
      Read(route, offset, stride);
      offset += stride;
    } while (offset < longest);
    return true;
  }

 private:
  SlotHeader& header(int writer) const {
    const int64_t offset = (turn_ * size_ + writer) * Pitch(size_, part_bytes_);
    return *reinterpret_cast<SlotHeader*>(staging_.data() + offset);
  }

  char* part(Pattern pattern, int writer, int reader) const {
    const int index = pattern == Pattern::kMulticast ? 0 : reader - (reader > writer ? 1 : 0);
    return reinterpret_cast<char*>(&header(writer) + 1) + index * part_bytes_;
  }

  bool ReadHeaders(int64_t& longest) const {
    CallDigest all = header(own_).digest;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != own_) all.Merge(header(peer).digest);
      longest = std::max(longest, header(peer).longest);
    }
    return all.agreed();
  }

  void Write(const Route& route, int64_t offset, int64_t stride) const {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == own_) continue;
      const Piece piece = Window(route.sends[peer], offset, stride);
      Copy(piece, {part(route.pattern, own_, peer), piece.size()});
      if (route.pattern == Pattern::kMulticast) break;
    }
  }

  void Read(const Route& route, int64_t offset, int64_t stride) const {
    const Piece own = Window(route.sends[own_], offset, stride);
    const Piece result = Window(route.receives[own_], offset, stride);
    if (route.pattern == Pattern::kReduce) {
      absl::InlinedVector<const char*, 8> rows(size_);
      for (int peer = 0; peer < size_; ++peer) {
        rows[peer] = peer == own_ ? own.data() : part(route.pattern, peer, own_);
      }
      return combine_(
          {route.scalar, route.op, rows, result.data(), std::ssize(result), route.divisor});
    }
    Copy(own, result);  // First, since it may lie where another member's piece will.
    for (int peer = 0; peer < size_; ++peer) {
      const Piece piece = Window(route.receives[peer], offset, stride);
      if (peer != own_) Copy({part(route.pattern, peer, own_), piece.size()}, piece);
    }
  }

  Team& team_;
  const int own_;
  const int size_;
  const int64_t part_bytes_;
  const Buffer staging_;
  void (*const combine_)(const CombineJob&);
  int64_t turn_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<LaneTransport>> MakeShmTransport(Team& team, int64_t slot_bytes) {
  const Topology& topology = team.topology();
  const int members = static_cast<int>(topology.members().size());
  const int64_t part = ShmTransport::PartBytes(members, slot_bytes);
  SHARDLINE_ASSIGN_OR_RETURN(
      Buffer staging,
      team.file().Append(ShmTransport::Pitch(members, part) * members * 2, "staging"));
  return std::make_unique<ShmTransport>(team, topology.member(), members, part, std::move(staging));
}

}  // namespace shardline
