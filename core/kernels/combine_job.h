#ifndef SHARDLINE_CORE_KERNELS_COMBINE_JOB_H_
#define SHARDLINE_CORE_KERNELS_COMBINE_JOB_H_

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace shardline {

// What a collective's elements are. Untyped bytes are reduced as fp32.
enum class Scalar : uint8_t {
  kUntyped,
  kBool,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

// The name and size of one element of a Scalar.
struct ScalarInfo {
  std::string_view name;  // As in torch.
  int64_t bytes;
};

// In the order of the enumeration.
inline constexpr auto kScalars = std::to_array<ScalarInfo>({{"bytes", 1},
                                                            {"bool", 1},
                                                            {"int8", 1},
                                                            {"uint8", 1},
                                                            {"int16", 2},
                                                            {"uint16", 2},
                                                            {"int32", 4},
                                                            {"uint32", 4},
                                                            {"int64", 8},
                                                            {"uint64", 8},
                                                            {"float16", 2},
                                                            {"bfloat16", 2},
                                                            {"float32", 4},
                                                            {"float64", 8}});

constexpr const ScalarInfo& InfoOf(Scalar scalar) { return kScalars[static_cast<int>(scalar)]; }

// Integers wrap around, and their average is rounded towards zero. For bool, a sum is "or" and a
// product "and". A NaN wins a minimum and a maximum.
enum class ReduceOp : uint8_t { kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor };

inline constexpr auto kReduceOpNames = std::to_array<std::string_view>(
    {"sum", "average", "product", "min", "max", "bitwise and", "bitwise or", "bitwise xor"});

constexpr std::string_view NameOf(ReduceOp op) { return kReduceOpNames[static_cast<int>(op)]; }

// Whether `op` is defined for `scalar`. Bitwise ones need integers or bool, and bool has no
// average.
constexpr bool CanReduce(ReduceOp op, Scalar scalar) {
  if (op >= ReduceOp::kAnd) return scalar != Scalar::kUntyped && scalar < Scalar::kFloat16;
  return op != ReduceOp::kAverage || scalar != Scalar::kBool;
}

// Reduces rows of host memory element by element, from the first row to the last. 16-bit floats
// are reduced in fp32 and rounded once. `to` may be one of the rows.
struct CombineJob {
  Scalar scalar = Scalar::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  std::span<const char* const> rows;
  char* to = nullptr;
  int64_t bytes = 0;
  // An average divides the sum by this, since a row may be a sum itself. Whole for integers.
  double divisor = 1;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_KERNELS_COMBINE_JOB_H_
