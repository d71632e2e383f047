#ifndef SHARDLINE_COMM_GLOO_INTERFACES_H_
#define SHARDLINE_COMM_GLOO_INTERFACES_H_

#include <string>
#include <utility>
#include <vector>

namespace shardline {

// The name and the numeric IP address, for each address of each network interface that has a
// carrier. The order is the system's, by which Gloo and NCCL choose too.
std::vector<std::pair<std::string, std::string>> ListInterfaces();

}  // namespace shardline

#endif  // SHARDLINE_COMM_GLOO_INTERFACES_H_
