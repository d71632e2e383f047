#include "aio/pinned_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "aio/operation.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"

namespace shardline {
namespace {

absl::Status CheckSize(int64_t bytes, std::string_view purpose) {
  if (bytes >= 0 && bytes <= int64_t{1} << 60) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(purpose, " cannot have ", bytes, " bytes"));
}

absl::StatusOr<Buffer> MapLocked(int64_t bytes, std::string_view purpose) {
  SHARDLINE_RETURN_IF_ERROR(CheckSize(bytes, purpose));
  const int64_t mapped = RoundUp(std::max<int64_t>(bytes, 1), kPageBytes);
  // A block on huge pages is one segment for the disk, and not 256.
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory, MapZeros(mapped, purpose));
  if (mlock(memory.data(), mapped) != 0) {  // Locking would have brought the pages in.
    for (int64_t at = 0; at < mapped; at += kPageBytes) memory.data()[at] = 0;
  }
  return memory.Slice(0, bytes);
}

bool IsGpu(const Device* device) { return device != nullptr && !device->is_host(); }

}  // namespace

absl::StatusOr<Buffer> AllocateLocked(int64_t bytes, std::string_view purpose) {
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory, MapLocked(bytes, purpose));
  return KeepFromChildren(memory);
}

absl::StatusOr<Buffer> AllocatePinned(Device* device, int64_t bytes, std::string_view purpose) {
  if (!IsGpu(device)) return AllocateLocked(bytes, purpose);
  SHARDLINE_RETURN_IF_ERROR(CheckSize(bytes, purpose));
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory,
                             device->AllocatePinned(bytes + kPageBytes, purpose));
  const auto address = reinterpret_cast<intptr_t>(memory.data());
  return memory.Slice(RoundUp(address, kPageBytes) - address, bytes);
}

absl::StatusOr<Buffer> AllocateRegistered(const std::shared_ptr<Io>& io, Device* device,
                                          int64_t bytes, std::string_view purpose) {
  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory, IsGpu(device)
                                                      ? AllocatePinned(device, bytes, purpose)
                                                      : MapLocked(bytes, purpose));
  io->Register(memory);
  return memory.OnRelease([weak = std::weak_ptr(io), pid = getpid()](const Buffer& released) {
    if (getpid() != pid) {
      // A child shares its parent's rings, and must not call a GPU's driver.
      [[maybe_unused]] const auto* abandoned = new Buffer(released);
    } else if (const std::shared_ptr<Io> alive = weak.lock()) {
      alive->Unregister(released);
    }
  });
}

}  // namespace shardline
