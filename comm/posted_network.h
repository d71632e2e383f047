#ifndef SHARDLINE_COMM_POSTED_NETWORK_H_
#define SHARDLINE_COMM_POSTED_NETWORK_H_

#include <memory>
#include <string>
#include <vector>

#include "comm/network.h"
#include "comm/post.h"

namespace shardline {

// A network to the ranks `elsewhere`, whose topics start with `prefix`. A post cannot tell that a
// rank has died, so that is found at the deadline.
std::unique_ptr<Network> MakePostedNetwork(std::shared_ptr<Post> post, std::string prefix,
                                           std::vector<int> elsewhere);

}  // namespace shardline

#endif  // SHARDLINE_COMM_POSTED_NETWORK_H_
