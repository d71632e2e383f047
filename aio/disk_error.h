#ifndef SHARDLINE_AIO_DISK_ERROR_H_
#define SHARDLINE_AIO_DISK_ERROR_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace shardline {

// The system's words for an errno. Unlike strerror it is thread-safe.
std::string DescribeErrno(int error);

// "cannot <action>: <cause>". The code is never one that blames memory or an argument.
absl::Status DiskError(std::string_view action, int error);

// For a read that finds nothing at `offset`.
absl::Status EndOfFileError(std::string_view action, int64_t offset);

// The errno that was given to DiskError, or 0.
int ErrnoOf(const absl::Status& status);

}  // namespace shardline

#endif  // SHARDLINE_AIO_DISK_ERROR_H_
