#ifndef SHARDLINE_COMM_COLLECTIVE_CALL_DIGEST_H_
#define SHARDLINE_COMM_COLLECTIVE_CALL_DIGEST_H_

#include <cstdint>

#include "comm/collective/collective.h"
#include "comm/collective/route.h"

namespace shardline {

// A digest of one rank's call, or of several ranks' once they are merged.
struct CallDigest {
  // Of all that the ranks must have in common, apart from sizes.
  uint64_t fingerprint = 0;
  // Each piece adds a hash of its size, sender and receiver where it is sent, and takes it away
  // where it is expected. So uneven sizes are compared without being exchanged.
  uint64_t balance = 0;
  // Not 0 once two merged fingerprints were unequal.
  uint64_t differs = 0;

  // The order of merges does not change what agreed() says.
  void Merge(const CallDigest& other) {
    balance += other.balance;
    differs |= other.differs | (fingerprint ^ other.fingerprint);
  }
  // For the merged digests of all ranks.
  bool agreed() const { return differs == 0 && balance == 0; }
};

// `number` counts the channel's calls. Ranks with different slots would cut a call differently.
CallDigest DigestOf(const Collective& call, const Route& route, int rank, int64_t number,
                    int64_t slot_bytes);

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_CALL_DIGEST_H_
