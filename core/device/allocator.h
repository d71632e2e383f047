#ifndef SHARDLINE_CORE_DEVICE_ALLOCATOR_H_
#define SHARDLINE_CORE_DEVICE_ALLOCATOR_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/device/buffer.h"

namespace shardline {

// A source of device memory, which a framework can replace with its own. Thread-safe.
class Allocator {
 public:
  virtual ~Allocator() = default;

  // Returns uninitialised memory, aligned to 64 bytes or more. `purpose` names it in errors.
  // Buffers may outlive the allocator.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_DEVICE_ALLOCATOR_H_
