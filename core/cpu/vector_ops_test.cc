// The reductions of collectives, for each instruction set. kernels_test.cc has the other loops.

#include "core/cpu/vector_ops.h"

#include <limits>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using ::testing::Each;

class CombineTest : public testing::TestWithParam<VectorOps> {
 protected:
  // Rows of one value each, of a length that ends inside a vector. The result replaces the second.
  template <typename T>
  static std::vector<T> Combine(Scalar scalar, ReduceOp op, const std::vector<T>& values) {
    constexpr int kCount = 133;
    std::vector<std::vector<T>> rows;
    std::vector<const char*> starts;
    rows.reserve(values.size());
    starts.reserve(values.size());
    for (const T value : values) {
      starts.push_back(reinterpret_cast<char*>(rows.emplace_back(kCount + 1, value).data()));
    }
    GetParam().combine({scalar, op, starts, reinterpret_cast<char*>(rows[1].data()),
                        kCount * sizeof(T), static_cast<double>(values.size())});
    EXPECT_TRUE(rows[1].back() == values[1] || values[1] != values[1]) << "wrote past the end";
    rows[1].pop_back();
    return rows[1];
  }

  template <typename T>
  static void CheckNumbers(Scalar scalar) {
    SCOPED_TRACE(InfoOf(scalar).name);
    EXPECT_THAT(Combine<T>(scalar, ReduceOp::kSum, {3, 1, 5}), Each(9));
    EXPECT_THAT(Combine<T>(scalar, ReduceOp::kAverage, {3, 1, 5}), Each(3));
    EXPECT_THAT(Combine<T>(scalar, ReduceOp::kProduct, {3, 2, 5}), Each(30));
    const T low = std::numeric_limits<T>::lowest();
    const T high = std::numeric_limits<T>::max();
    EXPECT_THAT(Combine<T>(scalar, ReduceOp::kMin, {high, 1, low}), Each(low));
    EXPECT_THAT(Combine<T>(scalar, ReduceOp::kMax, {high, 1, low}), Each(high));
  }
};

TEST_P(CombineTest, EveryTypeOfNumber) {
  CheckNumbers<int8_t>(Scalar::kInt8);
  CheckNumbers<uint8_t>(Scalar::kUint8);
  CheckNumbers<int16_t>(Scalar::kInt16);
  CheckNumbers<uint16_t>(Scalar::kUint16);
  CheckNumbers<int32_t>(Scalar::kInt32);
  CheckNumbers<uint32_t>(Scalar::kUint32);
  CheckNumbers<int64_t>(Scalar::kInt64);
  CheckNumbers<uint64_t>(Scalar::kUint64);
  CheckNumbers<float>(Scalar::kFloat32);
  CheckNumbers<double>(Scalar::kFloat64);
}

TEST_P(CombineTest, IntegersWrapAndRoundTowardsZero) {
  EXPECT_THAT(Combine<int8_t>(Scalar::kInt8, ReduceOp::kSum, {127, 1}), Each(-128));
  EXPECT_THAT(Combine<int32_t>(Scalar::kInt32, ReduceOp::kAverage, {-3, -4}), Each(-3));
}

TEST_P(CombineTest, BitsAndTruthValues) {
  EXPECT_THAT(Combine<int16_t>(Scalar::kInt16, ReduceOp::kAnd, {0x306, 0x503}), Each(0x102));
  EXPECT_THAT(Combine<int16_t>(Scalar::kInt16, ReduceOp::kOr, {0x306, 0x503}), Each(0x707));
  EXPECT_THAT(Combine<int16_t>(Scalar::kInt16, ReduceOp::kXor, {0x306, 0x503}), Each(0x605));
  EXPECT_THAT(Combine<uint8_t>(Scalar::kBool, ReduceOp::kSum, {1, 0, 1}), Each(1));
  EXPECT_THAT(Combine<uint8_t>(Scalar::kBool, ReduceOp::kProduct, {1, 0, 1}), Each(0));
}

TEST_P(CombineTest, NanWinsInAnyPlace) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    EXPECT_THAT(Combine<float>(Scalar::kFloat32, op, {nan, 1}), Each(testing::IsNan()));
    EXPECT_THAT(Combine<float>(Scalar::kFloat32, op, {1, nan, 2}), Each(testing::IsNan()));
  }
}

TEST_P(CombineTest, NarrowFloatsAreRoundedOnce) {
  // 256 + 1 + 1, which stays 256 if each sum is rounded.
  EXPECT_THAT(Combine<uint16_t>(Scalar::kBFloat16, ReduceOp::kSum, {0x4380, 0x3F80, 0x3F80}),
              Each(0x4381));
  // The sum of two 65504 is too large for fp16, but their average is not.
  EXPECT_THAT(Combine<uint16_t>(Scalar::kFloat16, ReduceOp::kAverage, {0x7BFF, 0x7BFF}),
              Each(0x7BFF));
  EXPECT_THAT(Combine<uint16_t>(Scalar::kFloat16, ReduceOp::kSum, {0x7BFF, 0x7BFF}), Each(0x7C00));
}

INSTANTIATE_TEST_SUITE_P(All, CombineTest, testing::ValuesIn(SupportedVectorOps()),
                         [](const auto& info) { return info.param.instruction_set; });

}  // namespace
}  // namespace shardline
