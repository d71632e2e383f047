#ifndef SHARDLINE_COMM_CHECKED_CHANNEL_H_
#define SHARDLINE_COMM_CHECKED_CHANNEL_H_

#include <memory>

#include "comm/channel.h"

namespace shardline {

// Wraps `channel` so that ranks compare each collective before they run it. If they differ,
// every rank gets an error that lists who called what. After any error, later calls fail at once.
std::unique_ptr<Channel> MakeCheckedChannel(std::unique_ptr<Channel> channel);

}  // namespace shardline

#endif  // SHARDLINE_COMM_CHECKED_CHANNEL_H_
