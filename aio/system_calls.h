#ifndef SHARDLINE_AIO_SYSTEM_CALLS_H_
#define SHARDLINE_AIO_SYSTEM_CALLS_H_

#include <sys/stat.h>

#include <cstdint>
#include <memory>
#include <string>

#include "aio/operation.h"

struct io_uring_params;  // NOLINT(readability-identifier-naming): the kernel's.

namespace shardline {

// The kernel, as far as it concerns disks. Tests inject their own. Each call returns what the
// kernel does, and minus the errno for a failure. Thread-safe.
class SystemCalls {
 public:
  virtual ~SystemCalls() = default;

  // These are open, fstat, mkdir, unlink, rmdir, rename, fallocate and posix_fadvise.
  virtual int Open(const std::string& path, int flags, mode_t mode) = 0;
  virtual int Stat(int fd, struct stat& status) = 0;
  virtual int MakeDirectory(const std::string& path, mode_t mode) = 0;
  virtual int Unlink(const std::string& path) = 0;
  virtual int RemoveDirectory(const std::string& path) = 0;
  virtual int Rename(const std::string& from, const std::string& to) = 0;
  virtual int Allocate(int fd, int mode, int64_t offset, int64_t bytes) = 0;
  virtual int Advise(int fd, int64_t offset, int64_t bytes, int advice) = 0;
  // Blocks until the operation has ended.
  virtual int64_t Run(const Operation& operation) = 0;

  // These are io_uring_setup, the mmap of a ring, io_uring_register and io_uring_enter.
  virtual int RingSetup(unsigned entries, io_uring_params& params) = 0;
  virtual int RingMap(int ring, int64_t offset, int64_t bytes, void*& address) = 0;
  virtual int RingRegister(int ring, unsigned opcode, const void* argument, unsigned size) = 0;
  virtual int RingEnter(int ring, unsigned submit, unsigned wait_for, unsigned flags) = 0;

  // Operations pass through a ring's memory and not through calls, so these two show them. The
  // first may change an operation that is about to go in, or fail it. The second returns the
  // result of one that has come out.
  virtual int RingStart(Operation& operation) = 0;
  virtual int64_t RingFinish(const Operation& operation, int64_t result) = 0;
};

// The calls of the running kernel.
std::shared_ptr<SystemCalls> RealSystemCalls();

}  // namespace shardline

#endif  // SHARDLINE_AIO_SYSTEM_CALLS_H_
