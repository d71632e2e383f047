#ifndef SHARDLINE_COMM_SHM_SHM_RENDEZVOUS_H_
#define SHARDLINE_COMM_SHM_SHM_RENDEZVOUS_H_

#include "absl/status/statusor.h"
#include "comm/collective/options.pb.h"
#include "comm/collective/topology.h"
#include "core/base/file_descriptor.h"

namespace shardline {

// Collective. Gives every member of the host a descriptor of the same empty, nameless file in
// memory.
//
// 1. The first member creates the file, and listens on an abstract Unix socket of the group's name.
// 2. Each other member connects and sends its rank, so that the first can tell who is missing.
// 3. The first answers with the descriptor. Both ends refuse a process of another user.
//
// Neither the file nor the socket has a path, so nothing outlives the processes however they end.
absl::StatusOr<FileDescriptor> ShareMemoryFile(const ConnectionOptions& options,
                                               const Topology& topology);

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_SHM_RENDEZVOUS_H_
