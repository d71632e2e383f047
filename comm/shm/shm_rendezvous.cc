#include "comm/shm/shm_rendezvous.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "comm/health/failure.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

absl::Status SystemError(std::string_view call) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot set up shared memory: ", call));
}

// How long the members wait for each other.
struct JoinLimit {
  bool HasEnded() const { return absl::Now() >= deadline || !check().ok(); }
  // Why it has ended, while `ranks` were missing.
  absl::Status Cause(const std::vector<int>& ranks) const {
    SHARDLINE_RETURN_IF_ERROR(check());
    Failure failure = MakeFailure(Failure::JOIN_TIMEOUT, ranks);
    failure.set_timeout_s(timeout_s);
    return ToStatus(failure);
  }

  double timeout_s;
  absl::Time deadline;
  absl::FunctionRef<absl::Status()> check;
};

struct Address {
  explicit Address(const std::string& name) {
    absl::StrCat("shardline-", name).copy(&value.sun_path[1], sizeof(value.sun_path) - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&value); }

  sockaddr_un value = {.sun_family = AF_UNIX, .sun_path = {}};
};

// A message of one byte and one descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {nullptr, 0, &data, 1, control.data(), control.size(), 0};
};

absl::StatusOr<FileDescriptor> OpenSocket() {
  FileDescriptor result(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!result) return SystemError("socket");
  return result;
}

bool AwaitInput(const FileDescriptor& socket, const JoinLimit& limit) {
  pollfd request = {socket.get(), POLLIN, 0};
  while (!limit.HasEnded()) {
    if (poll(&request, 1, 50) > 0) return true;
  }
  return false;
}

bool PeerIsOwnUser(const FileDescriptor& socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

absl::Status SendFile(const FileDescriptor& socket, int file) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(file));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  if (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) != 1) return SystemError("sendmsg");
  return absl::OkStatus();
}

absl::StatusOr<FileDescriptor> Serve(const std::string& name, const Topology& topology,
                                     const JoinLimit& limit) {
  FileDescriptor file(memfd_create("shardline", MFD_CLOEXEC));
  if (!file || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0) return SystemError("memfd_create");
  const std::vector<int>& members = topology.members();
  if (members.size() == 1) return file;

  SHARDLINE_ASSIGN_OR_RETURN(const FileDescriptor listener, OpenSocket());
  const Address address(name);
  if (bind(listener.get(), address.get(), sizeof(address.value)) != 0) return SystemError("bind");
  if (listen(listener.get(), topology.size()) != 0) return SystemError("listen");

  std::set<int32_t> missing;
  for (size_t i = 1; i < members.size(); ++i) missing.insert(topology.job_rank(members[i]));
  while (!missing.empty()) {
    if (!AwaitInput(listener, limit)) return limit.Cause({missing.begin(), missing.end()});
    const FileDescriptor peer(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    int32_t rank = 0;
    if (peer && PeerIsOwnUser(peer) && AwaitInput(peer, limit) &&
        recv(peer.get(), &rank, sizeof(rank), MSG_DONTWAIT) == sizeof(rank) &&
        missing.erase(rank) == 1) {
      SHARDLINE_RETURN_IF_ERROR(SendFile(peer, file.get()));
    }
  }
  return file;
}

absl::StatusOr<FileDescriptor> Join(const std::string& name, const Topology& topology,
                                    const JoinLimit& limit) {
  const int first = topology.job_rank(topology.members().front());
  SHARDLINE_ASSIGN_OR_RETURN(const FileDescriptor server, OpenSocket());
  const Address address(name);
  while (connect(server.get(), address.get(), sizeof(address.value)) != 0) {
    if (errno != ECONNREFUSED && errno != EAGAIN && errno != EINTR) return SystemError("connect");
    if (limit.HasEnded()) return limit.Cause({first});
    absl::SleepFor(absl::Milliseconds(1));
  }
  if (!PeerIsOwnUser(server)) {
    return absl::PermissionDeniedError(
        absl::StrCat("another user's process answered in place of rank ", first));
  }
  const int32_t rank = topology.job_rank(topology.rank());
  if (send(server.get(), &rank, sizeof(rank), MSG_NOSIGNAL) < 0) return SystemError("send");
  if (!AwaitInput(server, limit)) return limit.Cause({first});

  DescriptorMessage message;
  if (recvmsg(server.get(), &message.header, MSG_CMSG_CLOEXEC) != 1 ||
      CMSG_FIRSTHDR(&message.header) == nullptr) {
    return absl::UnavailableError(
        absl::StrCat("rank ", first, " exited, or has another rank ", rank));
  }
  int file = -1;
  std::memcpy(&file, CMSG_DATA(CMSG_FIRSTHDR(&message.header)), sizeof(file));
  return FileDescriptor(file);
}

}  // namespace

absl::StatusOr<FileDescriptor> ShareMemoryFile(const std::string& name, const Topology& topology,
                                               double timeout_s,
                                               absl::FunctionRef<absl::Status()> check) {
  const JoinLimit limit = {timeout_s, absl::Now() + absl::Seconds(timeout_s), check};
  return topology.member() == 0 ? Serve(name, topology, limit) : Join(name, topology, limit);
}

}  // namespace shardline
