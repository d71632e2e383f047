#include "aio/file.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "aio/directories.h"
#include "aio/disk_error.h"
#include "aio/signals.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

bool IsUnsupported(int result) { return result == -EOPNOTSUPP || result == -ENOSYS; }

// Resumes short transfers. Returns 0, also at the end of the file, or minus an errno.
int RunWhole(SystemCalls& calls, Operation operation) {
  while (operation.bytes > 0) {
    const int64_t result = calls.Run(operation);
    if (result == 0 && operation.kind == Operation::Kind::kWrite) return -EIO;
    if (result <= 0) return static_cast<int>(result);
    operation.offset += result;
    operation.data += result;
    operation.bytes -= result;
  }
  return 0;
}

}  // namespace

File::File(Parts parts, std::shared_ptr<SystemCalls> calls, std::shared_ptr<Notices> notices)
    : parts_(std::move(parts)),
      calls_(std::move(calls)),
      notices_(std::move(notices)),
      is_direct_(static_cast<bool>(parts_.direct)),
      name_is_durable_(parts_.directory.empty()),
      known_length_(parts_.status.st_size) {}

absl::StatusOr<int64_t> File::Size() const {
  struct stat status = {};
  const int result = calls_->Stat(fd(false), status);
  if (result < 0) return DiskError(absl::StrCat("find the size of ", name()), -result);
  return status.st_size;
}

absl::Status File::Reserve(int64_t offset, int64_t bytes) {
  SHARDLINE_RETURN_IF_ERROR(CheckRange(offset, bytes));
  if (bytes == 0) return absl::OkStatus();
  const FileSizeSignalBlock block;
  const int result = calls_->Allocate(fd(false), 0, offset, bytes);
  if (IsUnsupported(result)) {
    SHARDLINE_RETURN_IF_ERROR(ReserveByWriting(offset, bytes));
  } else if (result < 0) {
    return DiskError(Describe("reserve", offset, bytes), -result);
  }
  NoteLength(offset + bytes);
  return absl::OkStatus();
}

// Writes back what is there, which fills the holes.
absl::Status File::ReserveByWriting(int64_t offset, int64_t bytes) {
  constexpr int64_t kMostCachedBytes = 64 * kMiB;
  SHARDLINE_ASSIGN_OR_RETURN(const int64_t size, Size());
  std::vector<char> chunk;
  for (int64_t done = 0; done < bytes;) {
    const int64_t at = offset + done;
    const int64_t count = std::min(kMiB, bytes - done);
    chunk.assign(count, 0);
    done += count;
    int result = 0;
    if (at < size) {
      result = RunWhole(*calls_, {Operation::Kind::kRead, fd(false), at, chunk.data(), count});
    }
    if (result == 0) {
      result = RunWhole(*calls_, {Operation::Kind::kWrite, fd(false), at, chunk.data(), count});
    }
    if (result == 0 && (done == bytes || done % kMostCachedBytes == 0)) {
      // A network's file system finds only now that it is full.
      result = static_cast<int>(calls_->Run({Operation::Kind::kSync, fd(false)}));
      calls_->Advise(fd(false), offset, done, POSIX_FADV_DONTNEED);
    }
    if (result < 0) return DiskError(Describe("reserve", offset, bytes), -result);
  }
  return absl::OkStatus();
}

absl::Status File::Discard(int64_t offset, int64_t bytes) {
  SHARDLINE_RETURN_IF_ERROR(CheckRange(offset, bytes));
  if (bytes == 0) return absl::OkStatus();
  const int result =
      calls_->Allocate(fd(false), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
  if (result == 0 || IsUnsupported(result)) return absl::OkStatus();
  return DiskError(Describe("discard", offset, bytes), -result);
}

std::string File::Describe(Operation::Kind kind, int64_t offset, int64_t bytes) const {
  if (kind == Operation::Kind::kSync) return absl::StrCat("sync ", name());
  return Describe(kind == Operation::Kind::kRead ? "read" : "write", offset, bytes);
}

std::string File::Describe(std::string_view verb, int64_t offset, int64_t bytes) const {
  return absl::StrCat(verb, " ", bytes, " bytes at offset ", offset, " of ", name());
}

absl::Status File::CheckRange(int64_t offset, int64_t bytes) const {
  if (offset >= 0 && bytes >= 0 && bytes <= std::numeric_limits<int64_t>::max() - offset) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(Describe("there cannot be", offset, bytes));
}

void File::DisableDirect(int error) {
  is_direct_ = false;
  notices_->Add(absl::StrCat("O_DIRECT on ", parts_.status.st_dev),
                absl::StrCat("O_DIRECT is refused for ", name(), " (", DescribeErrno(error),
                             "), so I/O there goes through the page cache"));
}

void File::Lengthen(int64_t offset, int64_t bytes) {
  if (!is_direct_ || offset + bytes <= known_length_) return;
  // If this fails, the write either succeeds or says why not.
  if (calls_->Allocate(fd(false), 0, offset, bytes) == 0) NoteLength(offset + bytes);
}

void File::NoteLength(int64_t bytes) {
  int64_t known = known_length_;
  while (known < bytes && !known_length_.compare_exchange_weak(known, bytes)) {
  }
}

absl::Status File::SyncName() {
  if (name_is_durable_) return absl::OkStatus();
  if (const absl::Status status = SyncDirectory(*calls_, parts_.directory); !status.ok()) {
    return DiskError(absl::StrCat("sync the directory of ", name()), ErrnoOf(status));
  }
  name_is_durable_ = true;
  return absl::OkStatus();
}

}  // namespace shardline
