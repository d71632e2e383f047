#ifndef SHARDLINE_COMM_TESTING_FAKE_NETWORK_H_
#define SHARDLINE_COMM_TESTING_FAKE_NETWORK_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "comm/collective/network.h"

namespace shardline {

// A network for each of `ranks` threads of one process. As with Gloo, a send ends only when its
// receive has been posted. All report the first failure that any is asked to explain.
std::vector<std::unique_ptr<Network>> MakeFakeNetworks(int ranks);

// How many ranks one of them has had transfers with, and how many pieces it has sent and received.
struct FakeTraffic {
  int peers = 0;
  int pieces = 0;
  int64_t sent_bytes = 0;
};
FakeTraffic TrafficOf(const Network& fake);

}  // namespace shardline

#endif  // SHARDLINE_COMM_TESTING_FAKE_NETWORK_H_
