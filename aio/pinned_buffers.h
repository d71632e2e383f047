#ifndef SHARDLINE_AIO_PINNED_BUFFERS_H_
#define SHARDLINE_AIO_PINNED_BUFFERS_H_

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "aio/io.h"
#include "core/device/buffer.h"
#include "core/device/device.h"

namespace shardline {

// Gives out the memory that an Io moves fastest. Thread-safe.
class PinnedBuffers {
 public:
  explicit PinnedBuffers(std::weak_ptr<Io> io) : io_(std::move(io)) {}

  // AllocatePinned's memory, registered with the Io until the last copy of the result is gone. It
  // may outlive this object and the Io, and a forked child may drop it.
  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose,
                                  Device* device = nullptr) const;

 private:
  std::weak_ptr<Io> io_;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_PINNED_BUFFERS_H_
