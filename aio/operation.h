#ifndef SHARDLINE_AIO_OPERATION_H_
#define SHARDLINE_AIO_OPERATION_H_

#include <cstdint>

#include "core/device/buffer.h"

namespace shardline {

// Direct I/O is used only where address, offset and size are multiples of this.
constexpr int64_t kPageBytes = 4096;

// Whether direct I/O can use memory that starts at `data`.
inline bool IsPageAligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % kPageBytes == 0;
}

// Whether the `bytes` at `data` lie within `memory`.
inline bool Contains(const Buffer& memory, const char* data, int64_t bytes) {
  const auto start = reinterpret_cast<intptr_t>(data) - reinterpret_cast<intptr_t>(memory.data());
  return start >= 0 && start + bytes <= memory.size();
}

// One pread, pwrite or fdatasync. Its result is a count of bytes, or minus an errno.
struct Operation {
  enum class Kind : uint8_t { kRead, kWrite, kSync };

  Kind kind = Kind::kSync;
  int fd = -1;
  int64_t offset = 0;
  char* data = nullptr;
  int64_t bytes = 0;
  // Set by io_uring's queue, if the memory is registered with it.
  bool registered = false;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_OPERATION_H_
