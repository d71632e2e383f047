#include "aio/directories.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "aio/disk_error.h"
#include "core/base/file_descriptor.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

// Returns 0 or minus an errno.
int Make(SystemCalls& calls, const fs::path& path, std::vector<std::string>& made) {
  int result = calls.MakeDirectory(path, 0777);
  if (result == -ENOENT && path.has_parent_path() && path.has_relative_path()) {
    result = Make(calls, path.parent_path(), made);
    if (result == 0) result = calls.MakeDirectory(path, 0777);
  }
  if (result == 0) made.push_back(path);
  return result == -EEXIST ? 0 : result;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> MakeDirectories(SystemCalls& calls,
                                                         const std::string& path) {
  std::vector<std::string> made;
  const int result = Make(calls, path, made);
  if (result < 0) return DiskError(absl::StrCat("create the directory '", path, "'"), -result);
  return made;
}

absl::StatusOr<std::vector<std::string>> ListDirectory(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator at(path, error), end; !error && at != end; at.increment(error)) {
    names.push_back(at->path().filename());
  }
  if (error) return DiskError(absl::StrCat("list '", path, "'"), error.value());
  std::ranges::sort(names);
  return names;
}

absl::Status Rename(SystemCalls& calls, const std::string& from, const std::string& to) {
  const int result = calls.Rename(from, to);
  if (result == 0) return absl::OkStatus();
  return DiskError(absl::StrCat("rename '", from, "' to '", to, "'"), -result);
}

absl::Status RemoveFile(SystemCalls& calls, const std::string& path) {
  const int result = calls.Unlink(path);
  if (result == 0 || result == -ENOENT) return absl::OkStatus();
  return DiskError(absl::StrCat("remove '", path, "'"), -result);
}

absl::Status SyncDirectory(SystemCalls& calls, const std::string& path) {
  int result = calls.Open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
  if (result >= 0) {
    const FileDescriptor directory(result);
    result = static_cast<int>(calls.Run({Operation::Kind::kSync, directory.get()}));
    if (result == -EINVAL) result = 0;  // This file system does not sync directories.
  }
  if (result == 0) return absl::OkStatus();
  return DiskError(absl::StrCat("sync the directory '", path, "'"), -result);
}

}  // namespace shardline
