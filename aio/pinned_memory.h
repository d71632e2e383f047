#ifndef SHARDLINE_AIO_PINNED_MEMORY_H_
#define SHARDLINE_AIO_PINNED_MEMORY_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "aio/io.h"
#include "core/device/buffer.h"
#include "core/device/device.h"

namespace shardline {

// Returns zeros that direct I/O can use as they are: aligned, resident, on huge pages where the
// kernel has them, and locked as far as RLIMIT_MEMLOCK allows. A forked child must not touch them.
absl::StatusOr<Buffer> AllocateLocked(int64_t bytes, std::string_view purpose);

// The same, unless `device` is a GPU. Then it is aligned, uninitialised memory that the GPU's
// driver has pinned.
absl::StatusOr<Buffer> AllocatePinned(Device* device, int64_t bytes, std::string_view purpose);

// The same, registered with `io` until the last copy of the result is gone, which is the memory
// that an Io moves fastest. It may outlive the Io, and a forked child may drop it. Unless a GPU has
// pinned it, the child has a copy.
absl::StatusOr<Buffer> AllocateRegistered(const std::shared_ptr<Io>& io, Device* device,
                                          int64_t bytes, std::string_view purpose);

}  // namespace shardline

#endif  // SHARDLINE_AIO_PINNED_MEMORY_H_
