#ifndef SHARDLINE_COMM_HOSTS_MESSAGE_NETWORK_H_
#define SHARDLINE_COMM_HOSTS_MESSAGE_NETWORK_H_

#include <memory>
#include <string>
#include <vector>

#include "comm/collective/message_transport.h"
#include "comm/collective/network.h"

namespace shardline {

// A network to the ranks `elsewhere`, whose topics start with `prefix`. A transport cannot tell
// that a rank has died, so that is found at the deadline.
std::unique_ptr<Network> MakeMessageNetwork(std::shared_ptr<MessageTransport> transport,
                                            std::string prefix, std::vector<int> elsewhere);

}  // namespace shardline

#endif  // SHARDLINE_COMM_HOSTS_MESSAGE_NETWORK_H_
