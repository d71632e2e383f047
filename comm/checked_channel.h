#ifndef SHARDLINE_COMM_CHECKED_CHANNEL_H_
#define SHARDLINE_COMM_CHECKED_CHANNEL_H_

#include <cstdint>
#include <memory>
#include <string>

#include "comm/channel.h"

namespace shardline {

// Wraps `channel` so that ranks compare each collective before they run it. If they differ,
// every rank gets an error that lists who called what. After any error, later calls fail at once.
std::unique_ptr<Channel> MakeCheckedChannel(std::unique_ptr<Channel> channel);

// Collective. The comparison alone. Errors name it by `label`.
absl::Status CompareCalls(Channel& channel, const std::string& label,
                          const std::string& description, uint64_t history = 0);

}  // namespace shardline

#endif  // SHARDLINE_COMM_CHECKED_CHANNEL_H_
