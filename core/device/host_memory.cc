#include "core/device/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

absl::Status CannotAllocate(int64_t bytes, std::string_view purpose) {
  const int error = errno;
  return absl::ErrnoToStatus(error,
                             absl::StrCat("cannot allocate ", bytes, " bytes for ", purpose));
}

}  // namespace

absl::StatusOr<Buffer> MapMemory(int64_t bytes, int fd, int64_t offset, std::string_view purpose) {
  const int64_t reserved = bytes + kHugePageBytes;
  void* start = mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return CannotAllocate(bytes, purpose);
  std::shared_ptr<void> owner(start, [reserved](void* address) { munmap(address, reserved); });

  void* aligned = start;
  size_t space = reserved;
  std::align(kHugePageBytes, bytes, aligned, space);
  const int flags = MAP_FIXED | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
  if (mmap(aligned, bytes, PROT_READ | PROT_WRITE, flags, fd, offset) == MAP_FAILED) {
    return CannotAllocate(bytes, purpose);
  }
  return Buffer(aligned, bytes, std::move(owner));
}

absl::StatusOr<Buffer> MapZeros(int64_t bytes, std::string_view purpose) {
  SHARDLINE_ASSIGN_OR_RETURN(Buffer buffer, MapMemory(bytes, -1, 0, purpose));
  madvise(buffer.data(), bytes, MADV_HUGEPAGE);  // Only a hint.
  return buffer;
}

Buffer KeepFromChildren(const Buffer& memory) {
  if (memory.size() < kHugePageBytes) return memory;
  // The pages at its ends may hold something else too.
  const int64_t page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<intptr_t>(memory.data());
  const int64_t skipped = RoundUp(address, page) - address;
  char* first = memory.data() + skipped;
  const int64_t bytes = (memory.size() - skipped) / page * page;
  madvise(first, bytes, MADV_DONTFORK);  // If it fails, a child only costs more memory.
  return memory.OnRelease([first, bytes, pid = getpid()](const Buffer& released) {
    if (getpid() == pid) {
      madvise(first, bytes, MADV_DOFORK);  // The allocator may give the pages to anyone next.
    } else {
      // The child may have mapped something else at these addresses, which freeing would unmap.
      [[maybe_unused]] const auto* abandoned = new Buffer(released);
    }
  });
}

void CollapseToHugePages(const Buffer& memory) {
  constexpr int kMadviseCollapse = 25;  // Linux 6.1; newer than the sysroot.
  if (memory.size() >= kHugePageBytes) madvise(memory.data(), memory.size(), kMadviseCollapse);
}

absl::StatusOr<Buffer> HostAllocator::Allocate(int64_t bytes, std::string_view purpose) {
  if (bytes >= kHugePageBytes) return MapZeros(bytes, purpose);
  void* data = std::aligned_alloc(64, RoundUp(std::max<int64_t>(bytes, 1), 64));
  if (data == nullptr) return CannotAllocate(bytes, purpose);
  return Buffer(data, bytes, std::shared_ptr<void>(data, std::free));
}

}  // namespace shardline
