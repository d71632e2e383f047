#ifndef SHARDLINE_CORE_KERNELS_DTYPE_H_
#define SHARDLINE_CORE_KERNELS_DTYPE_H_

#include <cstdint>

namespace shardline {

// Norms are summed, and values are encoded, in blocks of this many elements, counted from the start
// of a parameter. Shards and buckets are cut between blocks, so cutting changes no block.
constexpr int64_t kBlockElements = 64;

// The types in which weights, gradients and optimizer state are held and sent.
enum class DType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  // The coded types, which codec_rules.inc defines. A block is its codes and then its scale, and a
  // short last block is padded with zeros. An array must be aligned as a scale is.
  kInt8,        // For gathered weights.
  kInt4,        // For gradients that travel.
  kSignedLog8,  // For first moments.
  kLog8,        // For second moments. It has no sign.
};

constexpr int64_t kScaleBytes = 4;

constexpr bool IsCoded(DType dtype) { return dtype >= DType::kInt8; }

// The bytes of one element of a type that is not coded.
constexpr int64_t SizeOf(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// The bytes of one block.
constexpr int64_t BlockBytes(DType dtype) {
  if (!IsCoded(dtype)) return kBlockElements * SizeOf(dtype);
  return (dtype == DType::kInt4 ? kBlockElements / 2 : kBlockElements) + kScaleBytes;
}

// The bytes of an array of `count` elements.
constexpr int64_t BytesOf(DType dtype, int64_t count) {
  if (!IsCoded(dtype)) return count * SizeOf(dtype);
  return (count + kBlockElements - 1) / kBlockElements * BlockBytes(dtype);
}

// Where an array starts, in host or device memory, and what it holds. Owns nothing.
struct Elements {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  // The array from `count` elements further on, which are whole blocks if it is coded. Null stays
  // null.
  constexpr Elements operator+(int64_t count) const {
    return {data == nullptr ? nullptr : static_cast<char*>(data) + BytesOf(dtype, count), dtype};
  }
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_KERNELS_DTYPE_H_
