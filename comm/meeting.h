#ifndef SHARDLINE_COMM_MEETING_H_
#define SHARDLINE_COMM_MEETING_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "comm/connection.h"
#include "comm/options.pb.h"
#include "comm/post.h"

namespace shardline {

// The same for processes that can share memory: it stands for the host, the container and the user.
std::string OwnPlace();

// Collective. Finds the ranks that have the same `place`, and connects all. Of `options` it needs
// the rank, the size and the deadline.
absl::StatusOr<std::shared_ptr<Connection>> Meet(ConnectionOptions options,
                                                 const std::shared_ptr<Post>& post,
                                                 const std::string& place);

// Hex digits that no other call returns.
std::string RandomName();

}  // namespace shardline

#endif  // SHARDLINE_COMM_MEETING_H_
