#ifndef SHARDLINE_COMM_COLLECTIVE_LANE_TRANSPORT_H_
#define SHARDLINE_COMM_COLLECTIVE_LANE_TRANSPORT_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "comm/collective/call_digest.h"
#include "comm/collective/lane.h"
#include "comm/collective/route.h"

namespace shardline {

// Moves the data of one lane's collectives. One thread at a time may call it.
class LaneTransport {
 public:
  virtual ~LaneTransport() = default;

  // Collective. Returns false on every rank, with no buffer changed, if the digests disagree.
  // `digest` may be null once an earlier one has shown that the routes fit.
  virtual absl::StatusOr<bool> Transfer(const Route& route, const CallDigest* digest,
                                        const Wait& wait) = 0;

  // An all-reduce up to this size is fastest if every rank reduces the whole.
  virtual int64_t small_bytes() const = 0;
  // A larger one goes in steps, of which each rank reduces this much. A multiple of 64.
  virtual int64_t share_bytes() const = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_LANE_TRANSPORT_H_
