// The kernels' entry points, and the only code that cannot run without a GPU.

#include "core/cuda/cuda_adafactor.h"
#include "core/cuda/cuda_blocks.h"

namespace shardline::gpu {

struct Block {
  __device__ int32_t index() const { return static_cast<int32_t>(blockIdx.x); }
  __device__ int32_t Peek(const volatile int32_t* pointer) const { return *pointer; }
  __device__ void Add(double* to, double value) const { atomicAdd(to, value); }

  template <typename Body>
  __device__ void Each(Body body) const {
    body(static_cast<int>(threadIdx.x));
  }

  // A kernel may call it once.
  template <typename Body, typename Use>
  __device__ void Sum(Body body, Use use) const {
    constexpr int kWarp = 32;
    __shared__ double warp_sums[kBlockThreads / kWarp];
    double sum = body(static_cast<int>(threadIdx.x));
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      sum += __shfl_down_sync(0xFFFFFFFF, sum, distance);
    }
    if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = sum;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int warp = 1; warp < kBlockThreads / kWarp; ++warp) sum += warp_sums[warp];
    use(sum);
  }
};

// __grid_constant__ lets a block index the table where it is, and not in a copy of its own.
#define SHARDLINE_ENTRY(Name, Launch)                          \
  extern "C" __global__ void __launch_bounds__(kBlockThreads)  \
      Shardline##Name(const __grid_constant__ Launch launch) { \
    Name(Block(), launch);                                     \
  }
SHARDLINE_CUDA_KERNELS(SHARDLINE_ENTRY)

}  // namespace shardline::gpu
