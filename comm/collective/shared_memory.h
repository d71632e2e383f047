#ifndef SHARDLINE_COMM_COLLECTIVE_SHARED_MEMORY_H_
#define SHARDLINE_COMM_COLLECTIVE_SHARED_MEMORY_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/device/buffer.h"

namespace shardline {

// Memory that all ranks of a group can address.
class SharedMemory {
 public:
  virtual ~SharedMemory() = default;

  // Collective. Returns the same zeroed memory on every rank. It goes back to the system when
  // every rank has dropped the group and all its buffers.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_SHARED_MEMORY_H_
