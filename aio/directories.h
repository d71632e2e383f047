#ifndef SHARDLINE_AIO_DIRECTORIES_H_
#define SHARDLINE_AIO_DIRECTORIES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/system_calls.h"

// Changes to directories. They block, and are durable only after SyncDirectory.

namespace shardline {

// Creates `path` and its missing parents, with the caller's umask. Returns the new ones.
absl::StatusOr<std::vector<std::string>> MakeDirectories(SystemCalls& calls,
                                                         const std::string& path);

// The names in a directory, sorted.
absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path);

// Atomically replaces the file `to`, or gives a directory a name that is free.
absl::Status Rename(SystemCalls& calls, const std::string& from, const std::string& to);

// A file that is missing counts as removed.
absl::Status RemoveFile(SystemCalls& calls, const std::string& path);

// Makes the changes to the names in `path` durable.
absl::Status SyncDirectory(SystemCalls& calls, const std::string& path);

}  // namespace shardline

#endif  // SHARDLINE_AIO_DIRECTORIES_H_
