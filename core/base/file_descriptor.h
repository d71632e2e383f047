#ifndef SHARDLINE_CORE_BASE_FILE_DESCRIPTOR_H_
#define SHARDLINE_CORE_BASE_FILE_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace shardline {

// Closes a descriptor when it goes. Holds -1 for none.
class FileDescriptor {
 public:
  // Takes ownership of `fd`.
  explicit FileDescriptor(int fd = -1) : fd_(fd) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~FileDescriptor() {
    if (fd_ >= 0) close(fd_);
  }

  // The descriptor, which this object still owns.
  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_FILE_DESCRIPTOR_H_
