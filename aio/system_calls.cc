#include "aio/system_calls.h"

#include <fcntl.h>
#include <liburing.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

namespace shardline {
namespace {

template <typename Call>
auto Uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result < 0 ? -errno : result;
}

int Result(int64_t result) { return result < 0 ? -errno : static_cast<int>(result); }

class Linux final : public SystemCalls {
 public:
  int Open(const std::string& path, int flags, mode_t mode) override {
    return Uninterrupted([&] { return open(path.c_str(), flags, mode); });
  }
  int Stat(int fd, struct stat& status) override { return Result(fstat(fd, &status)); }
  int MakeDirectory(const std::string& path, mode_t mode) override {
    return Result(mkdir(path.c_str(), mode));
  }
  int Unlink(const std::string& path) override { return Result(unlink(path.c_str())); }
  int RemoveDirectory(const std::string& path) override { return Result(rmdir(path.c_str())); }
  int Rename(const std::string& from, const std::string& to) override {
    return Result(std::rename(from.c_str(), to.c_str()));
  }
  int Allocate(int fd, int mode, int64_t offset, int64_t bytes) override {
    return Uninterrupted([&] { return fallocate(fd, mode, offset, bytes); });
  }
  int Advise(int fd, int64_t offset, int64_t bytes, int advice) override {
    return -posix_fadvise(fd, offset, bytes, advice);
  }
  int64_t Run(const Operation& op) override {
    return Uninterrupted([&]() -> int64_t {
      if (op.kind == Operation::Kind::kRead) return pread(op.fd, op.data, op.bytes, op.offset);
      if (op.kind == Operation::Kind::kWrite) return pwrite(op.fd, op.data, op.bytes, op.offset);
      return fdatasync(op.fd);
    });
  }

  int RingSetup(unsigned entries, io_uring_params& params) override {
    return Result(syscall(__NR_io_uring_setup, entries, &params));
  }
  int RingMap(int ring, int64_t offset, int64_t bytes, void*& address) override {
    address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, ring, offset);
    return address == MAP_FAILED ? -errno : 0;
  }
  int RingRegister(int ring, unsigned opcode, const void* argument, unsigned size) override {
    return Result(syscall(__NR_io_uring_register, ring, opcode, argument, size));
  }
  int RingEnter(int ring, unsigned submit, unsigned wait_for, unsigned flags) override {
    return Result(syscall(__NR_io_uring_enter, ring, submit, wait_for, flags, nullptr, size_t{0}));
  }
  int RingStart(Operation& /*operation*/) override { return 0; }
  int64_t RingFinish(const Operation& /*operation*/, int64_t result) override { return result; }
};

}  // namespace

std::shared_ptr<SystemCalls> RealSystemCalls() { return std::make_shared<Linux>(); }

}  // namespace shardline
