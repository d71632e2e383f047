#ifndef SHARDLINE_CORE_CUDA_CUDA_QUADS_H_
#define SHARDLINE_CORE_CUDA_CUDA_QUADS_H_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstdint>
#include <type_traits>

#include "core/cuda/cuda_launches.h"
#include "core/kernels/dtype.h"
#include "core/kernels/host_device.h"

// Loads and stores of four neighbouring elements, as fp32.

namespace shardline::gpu {

using Quad = std::array<float, kQuad>;

// Stands in for a count where all four elements exist and are aligned, so that one instruction
// moves them.
struct WholeQuad {};

// A quad as it lies in memory.
template <typename T>
struct alignas(kQuad * sizeof(T)) Packed {
  T elements[kQuad];
};

// Whether `pointer` may be used with WholeQuad. Null may.
template <typename T>
SHARDLINE_HOST_DEVICE bool IsAligned(const T* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % sizeof(Packed<T>) == 0;
}

// Rounds to nearest even.
template <typename T>
SHARDLINE_HOST_DEVICE T Narrow(float value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// Converts to fp32, which is exact.
SHARDLINE_HOST_DEVICE float Widen(float value) { return value; }
SHARDLINE_HOST_DEVICE float Widen(__half value) { return __half2float(value); }
SHARDLINE_HOST_DEVICE float Widen(__nv_bfloat16 value) { return __bfloat162float(value); }

template <typename T>
SHARDLINE_HOST_DEVICE Quad Load(const T* from, WholeQuad /*count*/) {
  const Packed<T> packed = *reinterpret_cast<const Packed<T>*>(from);
  Quad quad;
  for (int k = 0; k < kQuad; ++k) quad[k] = Widen(packed.elements[k]);
  return quad;
}

// Zeros follow the first `count`.
template <typename T>
SHARDLINE_HOST_DEVICE Quad Load(const T* from, int64_t count) {
  Quad quad;
  for (int k = 0; k < kQuad; ++k) quad[k] = k < count ? Widen(from[k]) : 0;
  return quad;
}

template <typename T>
SHARDLINE_HOST_DEVICE void Store(const Quad& quad, T* to, WholeQuad /*count*/) {
  Packed<T> packed;
  for (int k = 0; k < kQuad; ++k) packed.elements[k] = Narrow<T>(quad[k]);
  *reinterpret_cast<Packed<T>*>(to) = packed;
}

// Writes only the first `count`.
template <typename T>
SHARDLINE_HOST_DEVICE void Store(const Quad& quad, T* to, int64_t count) {
  for (int k = 0; k < kQuad; ++k) {
    if (k < count) to[k] = Narrow<T>(quad[k]);
  }
}

// Returns body(pointer), where the pointer has the elements' own type.
template <typename Body>
SHARDLINE_HOST_DEVICE auto WithPointer(Elements elements, Body body) {
  if (elements.dtype == DType::kFloat32) return body(static_cast<float*>(elements.data));
  if (elements.dtype == DType::kFloat16) return body(static_cast<__half*>(elements.data));
  return body(static_cast<__nv_bfloat16*>(elements.data));
}

}  // namespace shardline::gpu

#endif  // SHARDLINE_CORE_CUDA_CUDA_QUADS_H_
