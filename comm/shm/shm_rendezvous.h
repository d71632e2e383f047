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
// The first hands it out over an abstract Unix socket, to processes of its own user only. Neither
// the file nor the socket has a path, so nothing outlives the processes however they end.
absl::StatusOr<FileDescriptor> ShareMemoryFile(const ConnectionOptions& options,
                                               const Topology& topology);

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_SHM_RENDEZVOUS_H_
