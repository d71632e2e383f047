#ifndef SHARDLINE_CORE_DEVICE_DEVICE_H_
#define SHARDLINE_CORE_DEVICE_DEVICE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/device/buffer.h"
#include "core/device/kernels.h"
#include "core/device/stream.h"

namespace shardline {

// Memory, streams and kernels of one processor. It must outlive its streams. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  // Whether its memory is the host's, so that host code may read and write it.
  virtual bool is_host() const = 0;

  // The host's NUMA node that is closest to it, if it has one and that is known.
  virtual std::optional<int> numa_node() const { return std::nullopt; }

  // The stream on which the caller's own computation runs.
  virtual Stream& compute_stream() = 0;
  // A further stream, whose work may overlap with that of the others.
  virtual absl::StatusOr<std::unique_ptr<Stream>> CreateStream() = 0;

  // Returns uninitialised memory whose life is ordered with the compute stream: work queued
  // there may still use it after the last Buffer is gone. Another stream must wait for the
  // compute stream before its first use, and be waited for after its last.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) = 0;

  // Gives memory that the caller has allocated on the compute stream the life of Allocate's.
  virtual Buffer Adopt(Buffer buffer) = 0;

  // Returns host memory that copies reach without making the host wait. The last Buffer must
  // outlive the work that uses it.
  virtual absl::StatusOr<Buffer> AllocatePinned(int64_t bytes, std::string_view purpose) = 0;

  // The same for memory that may be very large, and that only `kernels().Copy` will be given.
  // On a GPU it lies on `numa_node`, and a forked child does not have it.
  virtual absl::StatusOr<Buffer> AllocatePinnedSlabs(int64_t bytes, std::string_view purpose) {
    return AllocatePinned(bytes, purpose);
  }

  // They live as long as the device, and take only its streams.
  virtual Kernels& kernels() = 0;
};

// The size of a bucket, unless the link's latency asks for more. The host's is summed from the
// cache that it was packed into. A GPU's keeps its kernels busy, and is small against its memory.
constexpr int64_t PreferredBucketBytes(bool on_host) { return int64_t{on_host ? 8 : 128} << 20; }

}  // namespace shardline

#endif  // SHARDLINE_CORE_DEVICE_DEVICE_H_
