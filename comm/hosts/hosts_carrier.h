#ifndef SHARDLINE_COMM_HOSTS_HOSTS_CARRIER_H_
#define SHARDLINE_COMM_HOSTS_HOSTS_CARRIER_H_

#include <memory>

#include "comm/collective/carrier.h"
#include "comm/shm/connection.h"

namespace shardline {

// A carrier among all ranks of several hosts, whose members talk through `local`. A multicast piece
// crosses the network once for each host, and a host reduces its pieces before it sends them.
// The connection must outlive it.
std::unique_ptr<Carrier> MakeHostsCarrier(Connection& connection, std::unique_ptr<Carrier> local);

}  // namespace shardline

#endif  // SHARDLINE_COMM_HOSTS_HOSTS_CARRIER_H_
