#ifndef SHARDLINE_AIO_FILE_OPENER_H_
#define SHARDLINE_AIO_FILE_OPENER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "aio/file.h"
#include "aio/notices.h"
#include "aio/system_calls.h"

namespace shardline {

// Makes Files. Io's methods of the same names state the contracts.
struct FileOpener {
  // Each blocks, and fails for a directory or a pipe. Where O_DIRECT is refused, the File uses the
  // page cache and `notices` says so.
  absl::StatusOr<std::shared_ptr<File>> Open(const std::string& path, File::Mode mode,
                                             mode_t permissions) const;
  absl::StatusOr<std::shared_ptr<File>> Reopen(int fd, File::Mode mode) const;
  absl::StatusOr<std::shared_ptr<File>> CreateNameless(const std::string& directory,
                                                       const std::string& what) const;

  // Every File shares these, so it may outlive the opener.
  std::shared_ptr<SystemCalls> calls;
  std::shared_ptr<Notices> notices;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_FILE_OPENER_H_
