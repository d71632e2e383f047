#include "comm/shm/shm_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"

namespace shardline {

absl::StatusOr<Buffer> ShmFile::Append(int64_t bytes, std::string_view purpose) {
  const int64_t offset = size_;
  bytes = std::max<int64_t>(bytes, 1);
  size_ += RoundUp(bytes, kHugePageBytes);
  // Unlike ftruncate, this cannot shrink what a faster rank has added.
  SHARDLINE_RETURN_IF_ERROR(Reserve(size_ - 1, 1, purpose));
  return MapMemory(bytes, file_.get(), offset, purpose);
}

absl::Status ShmFile::Reserve(int64_t offset, int64_t bytes, std::string_view purpose) const {
  int error = EINTR;
  while (bytes > 0 && error == EINTR) error = posix_fallocate(file_.get(), offset, bytes);
  if (bytes <= 0 || error == 0) return absl::OkStatus();
  return absl::ErrnoToStatus(error, absl::StrCat("cannot allocate shared memory for ", purpose));
}

}  // namespace shardline
