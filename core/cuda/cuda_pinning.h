#ifndef SHARDLINE_CORE_CUDA_CUDA_PINNING_H_
#define SHARDLINE_CORE_CUDA_CUDA_PINNING_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/cuda/cuda_context.h"
#include "core/device/buffer.h"

namespace shardline {

// Some kernels of Linux refuse to pin more than 2 or 4 GiB in one call. So the engine's offloaded
// state is pinned in slabs, which end where the address is a multiple of this.
constexpr int64_t kSlabBytes = int64_t{1} << 30;

// How many of the `bytes` at `data` lie in the slab of the first. One copy cannot span two slabs.
inline int64_t BytesInSlab(const void* data, int64_t bytes) {
  const int64_t left = kSlabBytes - reinterpret_cast<intptr_t>(data) % kSlabBytes;
  return bytes < left ? bytes : left;
}

// The driver's own page-locked host memory, in one range that anyone's copies may span.
absl::StatusOr<Buffer> PinWhole(const std::shared_ptr<CudaContext>& context, int64_t bytes,
                                std::string_view purpose);

// Page-locked host memory in slabs. It lies on the GPU's NUMA node, and on
// huge pages where the kernel allows. A forked child does not have it.
absl::StatusOr<Buffer> PinInSlabs(const std::shared_ptr<CudaContext>& context, int64_t bytes,
                                  std::string_view purpose);

}  // namespace shardline

#endif  // SHARDLINE_CORE_CUDA_CUDA_PINNING_H_
