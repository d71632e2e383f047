#ifndef SHARDLINE_CORE_KERNELS_EXACT_SUM_H_
#define SHARDLINE_CORE_KERNELS_EXACT_SUM_H_

#include <cstdint>
#include <cstring>

#include "core/kernels/host_device.h"
#include "core/kernels/jobs.h"

// Sums of squares that do not depend on how an array is cut, or on the order of its parts.
//
// A sum is kLimbs doubles whose total is its value. Each limb takes 16 of a float's 277 binary
// places, so 2^37 floats add into it without rounding, and sums add limb by limb in any order.

namespace shardline {

constexpr int kLimbs = 18;

// `value` must not be negative. If it is not finite, neither is the last limb.
SHARDLINE_HOST_DEVICE void AddExactly(float value, double* limbs) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  const uint32_t exponent = (bits >> 23) & 0xFF;
  if (exponent == 0xFF) {
    limbs[kLimbs - 1] += value;
    return;
  }
  const uint32_t place = exponent == 0 ? 0 : exponent - 1;  // Of the last bit, from 2^-149.
  uint64_t digits = uint64_t{(bits & 0x7FFFFF) | (exponent == 0 ? 0U : 1U << 23)} << (place % 16);
  for (uint64_t limb = place / 16; digits != 0; ++limb, digits >>= 16) {
    const uint64_t unit_bits = (1023 - 149 + 16 * limb) << 52;
    double unit = 0;
    std::memcpy(&unit, &unit_bits, sizeof(unit));
    limbs[limb] += unit * static_cast<double>(digits & 0xFFFF);
  }
}

// Adds the squares of the block that starts at `values[begin]`, of `count` values in all.
SHARDLINE_HOST_DEVICE void AddBlockSquares(const float* values, int64_t begin, int64_t count,
                                           double* limbs) {
  constexpr int kChains = 8;
  float chains[kChains] = {};
  const float* block = values + begin;
  if (count - begin >= kBlockElements) {
    for (int i = 0; i < kBlockElements; i += kChains) {
      for (int k = 0; k < kChains; ++k) chains[k] += block[i + k] * block[i + k];
    }
  } else {
    for (int i = 0; i < count - begin; ++i) chains[0] += block[i] * block[i];
  }
  float sum = 0;
  for (const float chain : chains) sum += chain;
  AddExactly(sum, limbs);
}

}  // namespace shardline

#endif  // SHARDLINE_CORE_KERNELS_EXACT_SUM_H_
