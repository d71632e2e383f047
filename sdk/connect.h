#ifndef SHARDLINE_SDK_CONNECT_H_
#define SHARDLINE_SDK_CONNECT_H_

#include "absl/status/statusor.h"
#include "comm/start/rendezvous.h"
#include "shardline/comm.h"

namespace shardline::sdk {

// Collective. Checks `job`, and connects its ranks through its store or its network. With neither,
// they find each other on their host by the job's name.
absl::StatusOr<Membership> Connect(const Job& job);

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_CONNECT_H_
