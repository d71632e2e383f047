#ifndef SHARDLINE_COMM_COLLECTIVE_LANE_H_
#define SHARDLINE_COMM_COLLECTIVE_LANE_H_

#include <cstdint>
#include <string_view>

namespace shardline {

// A connection has a few independent sequences of operations, each for one thread at a time.
// The side lane is for messages and for the connection's own barriers. The others can carry a
// channel of each subgroup.
enum Lane : uint8_t {
  kGatherLane,
  kReduceLane,
  kControlLane,
  kSideLane,
  kBackgroundLane,
  kReplicaLane,
};
constexpr int kLanes = 6;

// The lane whose sockets carry `lane`. Replicas need none of their own, since their pieces have
// their subgroup's tag.
constexpr Lane CarrierOf(Lane lane) { return lane == kReplicaLane ? kReduceLane : lane; }

// One rank's wait for others.
struct Wait {
  Lane lane;
  // Ends the sentence "rank 0 waited in ...".
  std::string_view what;
  double timeout_s;
  // As in Collective.
  bool for_all = false;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_LANE_H_
