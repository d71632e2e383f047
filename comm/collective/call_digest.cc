#include "comm/collective/call_digest.h"

#include <array>
#include <span>

#include "core/base/fingerprint.h"

namespace shardline {
namespace {

// Every bit of the result depends on every bit of both, so sums of these do not cancel by chance.
uint64_t Mix(uint64_t hash, uint64_t value) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  hash = (hash + 1) * kOdd + value;
  for (const int shift : {32, 29}) hash = (hash ^ (hash >> shift)) * kOdd;
  hash ^= hash >> 32;
  return hash;
}

uint64_t HashOfPiece(uint64_t from, uint64_t to, Piece piece) {
  return Mix(from << 32 | to, piece.size());
}

}  // namespace

CallDigest DigestOf(const Collective& call, const Route& route, int rank, int64_t number,
                    int64_t slot_bytes) {
  const std::array<uint64_t, 8> fields = {static_cast<uint64_t>(number),
                                          static_cast<uint64_t>(call.kind),
                                          static_cast<uint64_t>(call.root),
                                          static_cast<uint64_t>(call.op),
                                          static_cast<uint64_t>(call.scalar),
                                          call.on_gpu,
                                          call.history,
                                          static_cast<uint64_t>(slot_bytes)};
  CallDigest digest = {.fingerprint = Fingerprint(std::as_bytes(std::span(call.label)))};
  for (const uint64_t field : fields) digest.fingerprint = Mix(digest.fingerprint, field);
  for (const Collective::Array& array : call.further) {
    digest.fingerprint = Mix(digest.fingerprint, array.bytes);
  }
  for (size_t peer = 0; peer < route.sends.size(); ++peer) {
    digest.balance += HashOfPiece(rank, peer, route.sends[peer]);
    digest.balance -= HashOfPiece(peer, rank, route.receives[peer]);
  }
  return digest;
}

}  // namespace shardline
