#ifndef SHARDLINE_COMM_SHM_SHM_RENDEZVOUS_H_
#define SHARDLINE_COMM_SHM_SHM_RENDEZVOUS_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "comm/collective/topology.h"
#include "core/base/file_descriptor.h"

namespace shardline {

// Collective. Gives every member of the host a descriptor of the same empty, nameless file in
// memory.
//
// 1. The first member creates the file, and listens on an abstract Unix socket called `name`.
// 2. Each other member connects and sends its rank, so that the first can tell who is missing.
// 3. The first answers with the descriptor. Both ends refuse a process of another user.
//
// Neither the file nor the socket has a path, so nothing outlives the processes however they end.
// A wait calls `check` now and then, and ends with its error.
absl::StatusOr<FileDescriptor> ShareMemoryFile(const std::string& name, const Topology& topology,
                                               double timeout_s,
                                               absl::FunctionRef<absl::Status()> check);

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_SHM_RENDEZVOUS_H_
