// Sockets that no child process inherits. Other hosts learn of a rank's death when its connections
// close, and a child, such as a worker of a DataLoader, would hold them open.

#ifndef SHARDLINE_COMM_GLOO_PRIVATE_SOCKETS_H_
#define SHARDLINE_COMM_GLOO_PRIVATE_SOCKETS_H_

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gloo/transport/tcp/socket.h"

namespace shardline {

using SocketPtr = std::shared_ptr<gloo::transport::tcp::Socket>;

// `open` makes a socket with the flags that it is given, as socket(2) and accept4(2) do. The socket
// does not block. The result is null if there was none to accept.
absl::StatusOr<SocketPtr> OpenPrivateSocket(absl::FunctionRef<int(int flags)> open);

}  // namespace shardline

#endif  // SHARDLINE_COMM_GLOO_PRIVATE_SOCKETS_H_
