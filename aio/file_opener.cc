#include "aio/file_opener.h"

#include <fcntl.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "aio/directories.h"
#include "aio/disk_error.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

namespace fs = std::filesystem;

int FlagsOf(File::Mode mode) {
  if (mode == File::Mode::kRead) return O_RDONLY | O_CLOEXEC;
  return (mode == File::Mode::kWrite ? O_WRONLY : O_RDWR) | O_CLOEXEC;
}

std::string PathOf(int fd) { return absl::StrCat("/proc/self/fd/", fd); }

// Adds the direct descriptor. `path` serves where /proc is not mounted.
absl::StatusOr<std::shared_ptr<File>> Complete(const FileOpener& opener, File::Parts parts,
                                               const std::string& path, int flags) {
  SystemCalls& calls = *opener.calls;
  const std::string action = absl::StrCat("open ", parts.name);
  const int cached = parts.cached.get();
  if (const int result = calls.Stat(cached, parts.status); result < 0) {
    return DiskError(action, -result);
  }
  const mode_t type = parts.status.st_mode;
  if (S_ISDIR(type)) return DiskError(action, EISDIR);
  if (S_ISFIFO(type)) return DiskError(action, ESPIPE);
  fcntl(cached, F_SETFL, 0);  // Clears O_NONBLOCK.

  int direct = calls.Open(PathOf(cached), flags | O_DIRECT, 0);
  if (direct == -ENOENT && !path.empty()) direct = calls.Open(path, flags | O_DIRECT, 0);
  if (direct >= 0) {
    parts.direct = FileDescriptor(direct);
    // Reading ahead would cache pages that direct writes are changing.
    calls.Advise(cached, 0, 0, POSIX_FADV_RANDOM);
  } else if (direct != -EINVAL && direct != -EOPNOTSUPP && direct != -EPERM && direct != -EACCES) {
    return DiskError(action, -direct);
  }
  auto file = std::make_shared<File>(std::move(parts), opener.calls, opener.notices);
  if (direct < 0) file->DisableDirect(-direct);
  return file;
}

}  // namespace

absl::StatusOr<std::shared_ptr<File>> FileOpener::Open(const std::string& path, File::Mode mode,
                                                       mode_t permissions) const {
  if (path.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError("a path cannot hold a null byte");
  }
  File::Parts parts = {.name = absl::StrCat("'", path, "'")};
  const int create = mode == File::Mode::kRead ? 0 : O_CREAT;
  // Without O_NONBLOCK, opening a pipe would wait for its other end.
  const int fd = calls->Open(path, FlagsOf(mode) | create | O_NONBLOCK, permissions);
  if (fd < 0) return DiskError(absl::StrCat("open ", parts.name), -fd);
  parts.cached = FileDescriptor(fd);
  if (create != 0) {
    std::error_code error;
    const fs::path real = fs::canonical(path, error);
    parts.directory = (error ? fs::absolute(path, error) : real).parent_path();
  }
  return Complete(*this, std::move(parts), path, FlagsOf(mode));
}

absl::StatusOr<std::shared_ptr<File>> FileOpener::Reopen(int fd, File::Mode mode) const {
  File::Parts parts = {.name = absl::StrCat("descriptor ", fd)};
  std::error_code error;
  const fs::path path = fs::read_symlink(PathOf(fd), error);
  if (!error) absl::StrAppend(&parts.name, " ('", path.string(), "')");
  const std::string action = absl::StrCat("use ", parts.name);

  const int given = fcntl(fd, F_GETFL);
  const int access = given & O_ACCMODE;
  if (given < 0 || (access != O_RDWR && access != (FlagsOf(mode) & O_ACCMODE))) {
    return DiskError(action, EBADF);
  }
  const int own = calls->Open(PathOf(fd), FlagsOf(mode) | O_NONBLOCK, 0);
  if (own < 0) return DiskError(action, -own);
  parts.cached = FileDescriptor(own);
  if (mode != File::Mode::kRead && !error && fs::equivalent(path, PathOf(fd), error)) {
    parts.directory = path.parent_path();
  }
  return Complete(*this, std::move(parts), "", FlagsOf(mode));
}

absl::StatusOr<std::shared_ptr<File>> FileOpener::CreateNameless(const std::string& directory,
                                                                 const std::string& what) const {
  const std::string name = absl::StrCat(what, " in '", directory, "'");
  const std::string action = absl::StrCat("create ", name);
  const int flags = FlagsOf(File::Mode::kReadWrite);
  if (const auto made = MakeDirectories(*calls, directory); !made.ok()) {
    return DiskError(action, ErrnoOf(made.status()));
  }

  int fd = calls->Open(directory, flags | O_TMPFILE | O_EXCL, 0600);
  if (fd >= 0) {
    auto file = Complete(*this, {.name = name, .cached = FileDescriptor(fd)}, "", flags);
    if (ErrnoOf(file.status()) != ENOENT) return file;  // Else it needs a name to be opened twice.
  } else if (fd != -EOPNOTSUPP && fd != -EISDIR && fd != -EINVAL) {
    return DiskError(action, -fd);
  }

  std::random_device random;
  const std::string path =
      absl::StrCat(directory, "/.shardline-", absl::Hex(random()), absl::Hex(random()));
  fd = calls->Open(path, flags | O_CREAT | O_EXCL, 0600);
  if (fd < 0) return DiskError(action, -fd);
  auto file = Complete(*this, {.name = name, .cached = FileDescriptor(fd)}, path, flags);
  if (const int result = calls->Unlink(path); result < 0) {
    return DiskError(absl::StrCat("remove '", path, "', the name of ", name), -result);
  }
  return file;
}

}  // namespace shardline
