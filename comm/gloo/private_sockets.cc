#include "comm/gloo/private_sockets.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <vector>

#include "absl/strings/str_cat.h"

namespace shardline {
namespace {

struct PrivateSockets {
  // A fork waits for it, so that none falls between the opening of a socket and its entry here.
  // Abseil's mutex would hand itself to a waiter that the child does not have.
  std::mutex mutex;
  // By descriptor. Gloo closes them, so the inode tells whether a number still means the same one.
  std::vector<ino_t> inodes;
};

ino_t InodeOfSocket(int fd) {
  struct stat status = {};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// The numbers stay taken, because the child has copies of the objects that own them.
void ReplaceInChild(std::vector<ino_t>& inodes) {
  for (int fd = 0; fd < std::ssize(inodes); ++fd) {
    if (inodes[fd] == 0 || inodes[fd] != InodeOfSocket(fd)) continue;
    close(fd);
    const int unconnected = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (unconnected < 0 || unconnected == fd) continue;
    dup3(unconnected, fd, O_CLOEXEC);
    close(unconnected);
  }
  inodes.clear();
}

PrivateSockets& AllPrivateSockets() {
  static auto* const all = new PrivateSockets;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { all->mutex.lock(); }, [] { all->mutex.unlock(); },
                     [] {
                       ReplaceInChild(all->inodes);
                       all->mutex.unlock();
                     });
  return *all;
}

}  // namespace

absl::StatusOr<SocketPtr> OpenPrivateSocket(absl::FunctionRef<int(int flags)> open) {
  PrivateSockets& all = AllPrivateSockets();
  const std::scoped_lock lock(all.mutex);
  if (const int fd = open(SOCK_CLOEXEC | SOCK_NONBLOCK); fd >= 0) {
    if (fd >= std::ssize(all.inodes)) all.inodes.resize(fd + 1);
    all.inodes[fd] = InodeOfSocket(fd);
    return std::make_shared<gloo::transport::tcp::Socket>(fd);
  }
  const int error = errno;
  if (error == EAGAIN || error == ECONNABORTED) return nullptr;
  rlimit limit = {};
  if (error == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot open a socket: the process is at its limit of ", limit.rlim_cur,
                     " open files. Raise it with `ulimit -n`"));
  }
  return absl::UnavailableError(absl::ErrnoToStatus(error, "cannot open a socket").message());
}

}  // namespace shardline
