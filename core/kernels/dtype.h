#ifndef SHARDLINE_CORE_KERNELS_DTYPE_H_
#define SHARDLINE_CORE_KERNELS_DTYPE_H_

#include <cstdint>

namespace shardline {

// The types in which weights, gradients and optimizer state are held.
enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

// The bytes of one element.
constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Where an array starts, in host or device memory, and what it holds. Owns nothing.
struct Elements {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  // The array from `count` elements further on. Null stays null.
  constexpr Elements operator+(int64_t count) const {
    return {data == nullptr ? nullptr : static_cast<char*>(data) + count * SizeOf(dtype), dtype};
  }
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_KERNELS_DTYPE_H_
