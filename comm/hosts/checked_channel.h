#ifndef SHARDLINE_COMM_HOSTS_CHECKED_CHANNEL_H_
#define SHARDLINE_COMM_HOSTS_CHECKED_CHANNEL_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/collective/channel.h"
#include "comm/collective/lane_transport.h"
#include "comm/shm/connection.h"

namespace shardline {

// Opens a channel on a lane that has none. The ranks compare each collective before it changes
// any buffer. If they differ, every rank gets an error that lists who called what.
//
// That error ends this channel alone. A call that is wrong in itself is refused as an invalid
// argument, and leaves the channel as it was.
absl::StatusOr<std::unique_ptr<Channel>> OpenChannel(std::shared_ptr<Connection> connection,
                                                     Lane lane);
// The same among the ranks of one of its teams. One thread at a time may use a lane's channels.
absl::StatusOr<std::unique_ptr<Channel>> OpenChannel(std::shared_ptr<Connection> connection,
                                                     Team& team, Lane lane);

// A transport among a team's ranks on several hosts, whose members talk through `local`. A
// multicast piece crosses the network once for each host, and a host reduces its pieces before it
// sends them. The connection and the team must outlive it.
std::unique_ptr<LaneTransport> MakeHostsTransport(Connection& connection, const Team& team,
                                                  std::unique_ptr<LaneTransport> local);

}  // namespace shardline

#endif  // SHARDLINE_COMM_HOSTS_CHECKED_CHANNEL_H_
