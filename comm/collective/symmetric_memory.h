#ifndef SHARDLINE_COMM_COLLECTIVE_SYMMETRIC_MEMORY_H_
#define SHARDLINE_COMM_COLLECTIVE_SYMMETRIC_MEMORY_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/device/buffer.h"

namespace shardline {

// Device memory that gathers can reach without the transport's own staging buffers.
class SymmetricMemory {
 public:
  virtual ~SymmetricMemory() = default;

  // Collective. Returns uninitialised memory, which lives at least as long as the group. Where
  // it cannot be registered it still works, as ordinary memory.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) = 0;

  // Why the memory so far is not mapped by the peers, and what it is instead. Empty if it is.
  virtual std::string shortfall() const = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_SYMMETRIC_MEMORY_H_
