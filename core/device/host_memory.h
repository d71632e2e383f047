#ifndef SHARDLINE_CORE_DEVICE_HOST_MEMORY_H_
#define SHARDLINE_CORE_DEVICE_HOST_MEMORY_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/base/math.h"
#include "core/device/allocator.h"
#include "core/device/buffer.h"

namespace shardline {

// The size of a transparent huge page where ordinary pages have 4 KiB.
constexpr int64_t kHugePageBytes = 2 * kMiB;

// Maps `bytes` of the file `fd` from `offset`, shared, or private zeros if `fd` is -1. The
// address is aligned so that the kernel can use huge pages.
absl::StatusOr<Buffer> MapMemory(int64_t bytes, int fd, int64_t offset, std::string_view purpose);

// Private zeros, on huge pages where the kernel allows. Pages are taken when first touched.
absl::StatusOr<Buffer> MapZeros(int64_t bytes, std::string_view purpose);

// The same host memory, which forked children do not get for as long as the result lives. Else a
// child, such as a data loader's worker, would keep the old copy of each page that the parent goes
// on to write. A child must not touch the memory, but may drop the buffer. One smaller than a huge
// page is returned as it is.
Buffer KeepFromChildren(const Buffer& memory);

// Asks for huge pages, which most hosts do not give shared memory by themselves. Only a hint.
void CollapseToHugePages(const Buffer& memory);

// Serves large requests from MapZeros.
class HostAllocator final : public Allocator {
 public:
  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_DEVICE_HOST_MEMORY_H_
