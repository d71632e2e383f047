#ifndef SHARDLINE_CORE_BASE_MATH_H_
#define SHARDLINE_CORE_BASE_MATH_H_

#include <cstdint>

namespace shardline {

constexpr int64_t kMiB = int64_t{1} << 20;

// The quotient, rounded up. `value` must not be negative, and `divisor` must be positive.
constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

// The least multiple that is not below `value`, under the same conditions.
constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return CeilDiv(value, multiple) * multiple;
}

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_MATH_H_
