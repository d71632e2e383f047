#ifndef SHARDLINE_SDK_CONNECT_H_
#define SHARDLINE_SDK_CONNECT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "comm/shm/connection.h"
#include "shardline/comm.h"

namespace shardline::sdk {

// Collective.
absl::StatusOr<std::shared_ptr<Connection>> Connect(const Job& job);

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_CONNECT_H_
