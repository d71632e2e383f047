#ifndef SHARDLINE_COMM_TESTING_FAKE_NETWORK_H_
#define SHARDLINE_COMM_TESTING_FAKE_NETWORK_H_

#include <memory>
#include <vector>

#include "comm/collective/network.h"

namespace shardline {

// A network for each of `ranks` threads of one process. As with Gloo, a send ends only when its
// receive has been posted. All report the first failure that any is asked to explain.
std::vector<std::unique_ptr<Network>> MakeFakeNetworks(int ranks);

}  // namespace shardline

#endif  // SHARDLINE_COMM_TESTING_FAKE_NETWORK_H_
