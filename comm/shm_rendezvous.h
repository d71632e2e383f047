#ifndef SHARDLINE_COMM_SHM_RENDEZVOUS_H_
#define SHARDLINE_COMM_SHM_RENDEZVOUS_H_

#include "absl/status/statusor.h"
#include "comm/file_descriptor.h"
#include "comm/options.pb.h"

namespace shardline {

// Collective. Gives every rank a descriptor of the same empty, nameless file in memory.
//
// Rank 0 hands it out over an abstract Unix socket, to processes of its own user only. Neither
// the file nor the socket has a path, so nothing outlives the processes however they end.
absl::StatusOr<FileDescriptor> ShareMemoryFile(const ShmOptions& options);

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_RENDEZVOUS_H_
