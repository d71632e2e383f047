#include "zero/checkpoint/memory_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <span>

#include "absl/strings/str_cat.h"
#include "aio/disk_error.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"
#include "zero/checkpoint/checkpoint_format.h"

namespace shardline {
namespace {

constexpr const char* kSnapshotPurpose = "a snapshot";
constexpr int kMadvisePopulateWrite = 23;  // Linux 5.14; newer than the sysroot.

struct IndexPlace {
  int64_t offset = 0;
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

// `call` is pread or pwrite.
template <typename Call, typename Bytes>
absl::Status TransferAll(Call call, int fd, int64_t offset, Bytes* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const int64_t moved = call(fd, data + done, bytes - done, offset + done);
    if (moved == 0) return EndOfFileError("use a snapshot's memory", offset + done);
    if (moved < 0 && errno != EINTR) return DiskError("use a snapshot's memory", errno);
    done += std::max<int64_t>(moved, 0);
  }
  return absl::OkStatus();
}

absl::Status WritePlace(int fd, const IndexPlace& place) {
  return TransferAll(pwrite, fd, 0, reinterpret_cast<const char*>(&place), sizeof(place));
}

}  // namespace

absl::StatusOr<std::shared_ptr<MemoryFile>> MemoryFile::Open(const std::string& path) {
  FileDescriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) return DiskError(absl::StrCat("open '", path, "', the memory for snapshots"), errno);
  return std::shared_ptr<MemoryFile>(new MemoryFile(std::move(file)));
}

// The pages are taken now, since a lack of them later would be a signal and no error. Huge ones are
// much quicker to take, to map and to free, and the kernel makes one wherever there is a small one.
absl::StatusOr<Buffer> MemoryFile::Map(int64_t bytes) {
  const auto reserve = [&](int64_t offset, int64_t length) {
    int error = EINTR;
    while (error == EINTR) error = posix_fallocate(file_.get(), offset, length);
    return absl::ErrnoToStatus(error, "cannot allocate memory for a snapshot");
  };
  if (ftruncate(file_.get(), bytes) != 0) return DiskError("resize a snapshot's memory", errno);
  SHARDLINE_ASSIGN_OR_RETURN(Buffer memory, MapMemory(bytes, file_.get(), 0, kSnapshotPurpose));
  for (int64_t offset = 0; offset + kHugePageBytes <= bytes; offset += kHugePageBytes) {
    SHARDLINE_RETURN_IF_ERROR(reserve(offset, 1));
    madvise(memory.data() + offset, kPageBytes, kMadvisePopulateWrite);
    CollapseToHugePages(memory.Slice(offset, kHugePageBytes));
  }
  SHARDLINE_RETURN_IF_ERROR(reserve(0, bytes));
  madvise(memory.data(), bytes, kMadvisePopulateWrite);
  madvise(memory.data(), bytes, MADV_DONTFORK);
  return memory;
}

absl::StatusOr<Buffer> MemoryFile::Overwrite(int64_t bytes,
                                             const CheckpointStorage::Account& account) {
  begun_ = std::chrono::steady_clock::now();
  SHARDLINE_RETURN_IF_ERROR(WritePlace(file_.get(), {}));
  // The documents of a save vary in length, which should seldom need a new mapping.
  const int64_t wanted = RoundUp(kPageBytes + bytes, kMiB / 4);
  if (mapped_.size() < wanted || mapped_.size() > wanted + kMiB / 4) {
    mapped_ = {};
    const auto map = [&](int64_t size, std::string_view /*purpose*/) { return Map(size); };
    SHARDLINE_ASSIGN_OR_RETURN(mapped_,
                               account ? account(wanted, kSnapshotPurpose, map) : Map(wanted));
  }
  return mapped_.Slice(kPageBytes, bytes);
}

absl::Status MemoryFile::Commit(const MemoryIndex& index) {
  const std::string bytes = index.SerializeAsString();
  SHARDLINE_RETURN_IF_ERROR(
      TransferAll(pwrite, file_.get(), mapped_.size(), bytes.data(), std::ssize(bytes)));
  duration_ = absl::FromChrono(std::chrono::steady_clock::now() - begun_);
  return WritePlace(file_.get(), {mapped_.size(), std::ssize(bytes), ChecksumOf(bytes)});
}

std::optional<MemoryIndex> MemoryFile::ReadIndex() const {
  IndexPlace place;
  const int64_t size = lseek(file_.get(), 0, SEEK_END);
  if (!TransferAll(pread, file_.get(), 0, reinterpret_cast<char*>(&place), sizeof(place)).ok() ||
      place.offset < 0 || place.bytes <= 0 || place.bytes > size - place.offset) {
    return std::nullopt;
  }
  std::string bytes(place.bytes, '\0');
  MemoryIndex index;
  if (!TransferAll(pread, file_.get(), place.offset, bytes.data(), place.bytes).ok() ||
      ChecksumOf(bytes) != place.checksum || !index.ParseFromString(bytes)) {
    return std::nullopt;
  }
  return index;
}

absl::Status MemoryFile::Read(int64_t offset, const Buffer& to) const {
  return TransferAll(pread, file_.get(), kPageBytes + offset, to.data(), to.size());
}

}  // namespace shardline
