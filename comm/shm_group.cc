#include "comm/shm_group.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/shm_board.h"
#include "comm/shm_channel.h"
#include "comm/shm_rendezvous.h"
#include "core/host_memory.h"
#include "core/status_macros.h"

namespace shardline {
namespace {

enum Lane : uint8_t { kGatherLane, kReduceLane, kControlLane, kAllocateLane };
static_assert(kAllocateLane < ShmBoard::kLanes);

constexpr int kMadviseCollapse = 25;  // Linux 6.1; newer than the sysroot.

// Maps one file piece by piece. Ranks that ask for the same sizes get the same pieces.
class GrowingFile {
 public:
  explicit GrowingFile(FileDescriptor file) : file_(std::move(file)) {}

  // Pages are taken when they are first touched.
  absl::StatusOr<Buffer> Append(int64_t bytes, std::string_view purpose) {
    const int64_t offset = size_;
    bytes = std::max<int64_t>(bytes, 1);
    size_ += RoundUp(bytes, kHugePageBytes);
    // Unlike ftruncate, this cannot shrink what a faster rank has added.
    SHARDLINE_RETURN_IF_ERROR(Reserve(size_ - 1, 1, purpose));
    return MapMemory(bytes, file_.get(), offset, purpose);
  }

  // Takes the pages now, so that a lack of memory is an error and not a signal.
  absl::Status Reserve(int64_t offset, int64_t bytes, std::string_view purpose) const {
    int error = EINTR;
    while (bytes > 0 && error == EINTR) error = posix_fallocate(file_.get(), offset, bytes);
    if (bytes <= 0 || error == 0) return absl::OkStatus();
    return absl::ErrnoToStatus(error, absl::StrCat("cannot allocate shared memory for ", purpose));
  }

  int64_t size() const { return size_; }

 private:
  FileDescriptor file_;
  int64_t size_ = 0;
};

class ShmMemory final : public SharedMemory {
 public:
  ShmMemory(std::shared_ptr<ShmBoard> board, GrowingFile file)
      : board_(std::move(board)), file_(std::move(file)) {}

  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override {
    const absl::StatusOr<Buffer> buffer = MapAndReserveShare(bytes, purpose);
    if (!buffer.ok()) return board_->Fail(buffer.status());
    SHARDLINE_RETURN_IF_ERROR(
        board_->Barrier(kAllocateLane, absl::StrCat("the allocation of ", purpose)));
    Collapse(*buffer, 0, bytes);
    return buffer->Slice(0, bytes);
  }

 private:
  absl::StatusOr<Buffer> MapAndReserveShare(int64_t bytes, std::string_view purpose) {
    const int64_t offset = file_.size();
    SHARDLINE_ASSIGN_OR_RETURN(Buffer buffer, file_.Append(bytes, purpose));
    const int64_t share = RoundUp(CeilDiv(bytes, board_->size()), kHugePageBytes);
    const int64_t begin = std::min(bytes, share * board_->rank());
    const int64_t length = std::min(share, bytes - begin);
    SHARDLINE_RETURN_IF_ERROR(file_.Reserve(offset + begin, length, purpose));
    Collapse(buffer, begin, length);
    return buffer;
  }

  // Asks for huge pages, which most hosts do not give shared memory by themselves. Only a hint.
  static void Collapse(const Buffer& buffer, int64_t begin, int64_t bytes) {
    if (bytes >= kHugePageBytes) madvise(buffer.data() + begin, bytes, kMadviseCollapse);
  }

  const std::shared_ptr<ShmBoard> board_;
  GrowingFile file_;
};

absl::Status Validate(const ShmOptions& options) {
  if (options.rank() < 0 || options.rank() >= options.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no rank ", options.rank(), " among ", options.size()));
  }
  if (options.name().empty() || options.name().size() > 90) {
    return absl::InvalidArgumentError("a group's name must have 1 to 90 bytes");
  }
  if (!(options.timeout_s() > 0)) return absl::InvalidArgumentError("timeout_s must be positive");
  if (options.slot_bytes() < 0) return absl::InvalidArgumentError("slot_bytes is negative");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<HostChannels> ConnectShm(const ShmOptions& options) {
  SHARDLINE_RETURN_IF_ERROR(Validate(options));
  SHARDLINE_ASSIGN_OR_RETURN(FileDescriptor descriptor, ShareMemoryFile(options));
  GrowingFile file(std::move(descriptor));
  SHARDLINE_ASSIGN_OR_RETURN(Buffer memory,
                             file.Append(ShmBoard::Bytes(options.size()), "barriers"));
  const auto board = std::make_shared<ShmBoard>(options, std::move(memory));
  SHARDLINE_RETURN_IF_ERROR(board->Join());

  const int64_t bytes =
      ShmStagingBytes(options.size(), options.slot_bytes() > 0 ? options.slot_bytes() : 2 * kMiB);
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer staging, file.Append(kAllocateLane * bytes, "staging"));
  const auto channel = [&](Lane lane) {
    return MakeShmChannel(board, lane, staging.Slice(lane * bytes, bytes));
  };
  return HostChannels{channel(kGatherLane), channel(kReduceLane), channel(kControlLane),
                      std::make_unique<ShmMemory>(board, std::move(file))};
}

}  // namespace shardline
