// The properties of the codec and of stochastic rounding, on every device.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "core/testing/kernels_fixture.h"
#include "gmock/gmock.h"

namespace shardline {
namespace {

using Bytes = std::vector<uint8_t>;

constexpr std::array kCoded = {DType::kInt8, DType::kInt4, DType::kSignedLog8, DType::kLog8};
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kLeastNormal = std::numeric_limits<float>::min();
constexpr float kLargest = std::numeric_limits<float>::max();

bool IsLinear(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kInt4; }
bool Same(float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }

double Mean(const Floats& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// Each block has a size of its own, from denormal to huge, and half of them have one odd value.
Floats Awkward(int64_t count, uint64_t seed, DType dtype) {
  constexpr std::array kOdd = {0.0F, -0.0F, 1e-44F, 1e4F, kLargest, kInfinity, -kInfinity, kNan};
  std::mt19937_64 random(seed);
  Floats values = Random(count, seed);
  for (int64_t first = 0; first < count; first += kBlockElements) {
    const int64_t size = std::min(kBlockElements, count - first);
    const int exponent = static_cast<int>(random() % 290) - 170;  // Some become all zeros.
    for (int64_t i = first; i < first + size; ++i) {
      values[i] = std::ldexp(values[i], exponent - static_cast<int>(random() % 40 / 30 * 20));
    }
    const float odd = kOdd[random() % kOdd.size()];
    if (random() % 2 == 0) values[first + static_cast<int64_t>(random() % size)] = odd;
  }
  if (dtype == DType::kLog8) {
    for (float& value : values) value = std::abs(value);
  }
  return values;
}

// How far the codes around `value` may be apart, in a block whose finite values reach `largest`.
double StepAt(DType dtype, double value, double largest) {
  if (IsLinear(dtype)) {
    return std::max<double>(largest / (dtype == DType::kInt8 ? 126 : 6), kLeastNormal) * 1.0001;
  }
  const double top = std::max<double>(largest, kLeastNormal);
  const double lowest = std::ldexp(top, dtype == DType::kLog8 ? -31 : -15);
  if (std::abs(value) < lowest) return 2 * lowest;
  // Beyond the largest point there is none to round up to.
  return std::max<double>(std::abs(value), kLeastNormal) / (std::abs(value) > 3e38 ? 4 : 8);
}

class CodecTest : public KernelsTest {
 protected:
  // A guard byte follows the blocks.
  Elements Encode(const Floats& values, DType dtype, Dither dither = {}) {
    const int64_t count = std::ssize(values);
    const Elements coded = {Put(Bytes(BytesOf(dtype, count) + 1, 0xAB)), dtype};
    kernels().Convert(stream(),
                      {{.from = {Put(values)}, .to = coded, .count = count, .dither = dither}});
    EXPECT_EQ(Get(static_cast<uint8_t*>(coded.data) + BytesOf(dtype, count), 1)[0], 0xAB);
    return coded;
  }

  Floats Decode(Elements coded, int64_t count) {
    float* to = Put(Floats(count + 1, 7));
    kernels().Convert(stream(), {{coded, {to}, count}});
    EXPECT_EQ(Get(to + count, 1)[0], 7);
    return Get(to, count);
  }

  Bytes BytesAt(Elements array, int64_t count) {
    return Get(static_cast<uint8_t*>(array.data), BytesOf(array.dtype, count));
  }

  // Adam on `count` bf16 weights of 1 with no masters, and 8-bit moments.
  UpdateJob LeanJob(int64_t count) {
    return {.weight = {Put(Halves(count, ToBFloat16(1))), DType::kBFloat16},
            .first_moment = Encode(Floats(count), DType::kSignedLog8),
            .second_moment = Encode(Floats(count), DType::kLog8),
            .steps = Put(std::vector<int64_t>(1)),
            .count = count};
  }
};

TEST_P(CodecTest, EveryValueComesBackWithinAStep) {
  for (const DType dtype : kCoded) {
    for (const int64_t count : {1, 33, 63, 64, 65, 4096 + 31, 20'000}) {
      const Floats values = Awkward(count, count, dtype);
      for (const uint64_t key : {0, 1}) {
        const Floats back = Decode(Encode(values, dtype, {key}), count);
        for (int64_t first = 0; first < count; first += kBlockElements) {
          const int64_t end = std::min(first + kBlockElements, count);
          float largest = 0;
          for (int64_t i = first; i < end; ++i) {
            if (std::isfinite(values[i])) largest = std::max(largest, std::abs(values[i]));
          }
          for (int64_t i = first; i < end; ++i) {
            const bool exact = !std::isfinite(values[i]) || values[i] == 0;
            const double most = StepAt(dtype, values[i], largest) * (key == 0 ? 0.5001 : 1);
            ASSERT_TRUE(exact ? Same(back[i], values[i])
                              : std::abs(double{back[i]} - values[i]) <= most)
                << values[i] << " became " << back[i] << " in type " << static_cast<int>(dtype);
            // Adam divides by it.
            ASSERT_FALSE(dtype == DType::kLog8 && values[i] >= kLeastNormal && back[i] == 0);
          }
        }
      }
    }
  }
}

TEST_P(CodecTest, ZeroBytesAreZeros) {
  for (const DType dtype : kCoded) {
    const Elements zeros = {Put(Bytes(BytesOf(dtype, 70))), dtype};
    EXPECT_THAT(Decode(zeros, 70), testing::Each(0));
    const Elements cleared = Encode(Floats(70, 3), dtype);
    kernels().Convert(stream(), {{{}, cleared, 70}});
    EXPECT_THAT(Decode(cleared, 70), testing::Each(0));
  }
}

TEST_P(CodecTest, AShortBlockIsPaddedWithZeros) {
  for (const DType dtype : kCoded) {
    const Floats back = Decode(Encode(Floats(3, 2), dtype, {5}), kBlockElements);
    EXPECT_THAT(Floats(back.begin() + 3, back.end()), testing::Each(0));
  }
}

TEST_P(CodecTest, MomentsLoseNothingOnTheWayThroughFloats) {
  constexpr int64_t kCount = 20'003;
  for (const DType dtype : {DType::kSignedLog8, DType::kLog8}) {
    const Floats once = Decode(Encode(Awkward(kCount, 1, dtype), dtype, {3}), kCount);
    EXPECT_TRUE(std::ranges::equal(Decode(Encode(once, dtype), kCount), once, Same));
  }
}

// Checkpoints hold these bytes.
TEST_P(CodecTest, MomentsHaveTheDocumentedBytes) {
  const Bytes first = BytesAt(Encode({1, -0.5, 0.9375, 0, 1e-9}, DType::kSignedLog8), 5);
  EXPECT_EQ(Bytes(first.begin(), first.begin() + 5), Bytes({127, 128 + 119, 126, 0, 0}));
  EXPECT_EQ(Bytes(first.end() - 4, first.end()), Bytes({0, 0, 0x80, 0x3F}));
  const Bytes second = BytesAt(Encode({1, 1e-20, kInfinity, kNan, 0}, DType::kLog8), 5);
  EXPECT_EQ(Bytes(second.begin(), second.begin() + 5), Bytes({253, 1, 254, 255, 0}));
  EXPECT_EQ(Bytes(second.end() - 4, second.end()), Bytes({0, 0, 0x80, 0xBF}));
}

TEST_P(CodecTest, DitherHasNoBiasEvenBesideAnOutlier) {
  constexpr int64_t kCount = 1 << 16;
  constexpr float kSmall = 0.0021F;
  Floats values(kCount, kSmall);
  for (int64_t i = 0; i < kCount; i += kBlockElements) values[i] = 1;
  for (const DType dtype : kCoded) {
    Floats back = Decode(Encode(values, dtype, {7}), kCount);
    std::erase_if(back, [](float value) { return value > 0.5; });
    // Four standard deviations of the mean.
    EXPECT_NEAR(Mean(back), kSmall, 4 * std::sqrt(kSmall * StepAt(dtype, kSmall, 1) / kCount));
    EXPECT_NE(BytesAt(Encode(values, dtype, {7}), kCount),
              BytesAt(Encode(values, dtype, {8}), kCount));
  }
}

TEST_P(CodecTest, DitherDoesNotDependOnRowsOrPieces) {
  constexpr int64_t kRow = 1100 * kBlockElements;
  const Floats values = Random(2 * kRow, 2);
  const Elements rows = Encode(Floats(2 * kRow), DType::kInt4);
  kernels().Convert(stream(), {{{Put(values)}, rows, kRow, 1, false, 2, kRow, kRow, {9, 64}}});
  EXPECT_EQ(BytesAt(rows, 2 * kRow), BytesAt(Encode(values, DType::kInt4, {9, 64}), 2 * kRow));
}

TEST_P(CodecTest, SumDecodesItsRowsAndSquaresWhatItStores) {
  constexpr int64_t kStride = 70 * kBlockElements;
  constexpr int64_t kCount = kStride - 9;
  const Elements rows = Encode(Random(2 * kStride, 3), DType::kInt4);
  const Floats decoded = Decode(rows, 2 * kStride);
  const Elements to = {Put(Halves(kCount, ToBFloat16(2))), DType::kBFloat16};
  double* squares = PutSquares();
  kernels().Sum(stream(), {{rows, kStride, 2, to, kCount, 0.5, true, squares}});
  const Floats sums = Decode(to, kCount);
  double expected = 0;
  for (int64_t i = 0; i < kCount; ++i) {
    ASSERT_NEAR(sums[i], (decoded[i] + decoded[kStride + i]) / 2 + 2, std::abs(sums[i]) / 255);
    expected += double{sums[i]} * sums[i];
  }
  EXPECT_NEAR(Get(squares, 1)[0], expected, 1e-6 * expected);

  kernels().Sum(stream(),
                {{Encode({1, -kInfinity}, DType::kInt4), 0, 1, to, 2, 1, false, squares}});
  EXPECT_EQ(Get(squares, 1)[0], kInfinity);
}

// Each step is a fortieth of the distance between bf16 numbers.
TEST_P(CodecTest, AWeightWithNoMasterKeepsSmallUpdates) {
  constexpr int64_t kCount = 4099;
  const UpdateJob job = {.hyper = {Algorithm::kSgd, 1e-4},
                         .gradient = {Put(Halves(kCount, ToBFloat16(1))), DType::kBFloat16},
                         .weight = LeanJob(kCount).weight,
                         .steps = Put(std::vector<int64_t>(1)),
                         .count = kCount};
  for (uint32_t step = 1; step <= 100; ++step) {
    kernels().Update(stream(), {job}, Put(std::vector<StepState>{{.steps = step}}));
  }
  const Floats weights = Decode(job.weight, kCount);
  EXPECT_NEAR(Mean(weights), 0.99, 4e-4);
  EXPECT_GT(std::ranges::min(weights), 0.94);  // No element has the same luck in every step.
}

// Each step's decay is a hundredth of the distance between codes.
TEST_P(CodecTest, TheSecondMomentDecays) {
  constexpr int64_t kCount = 4099;
  UpdateJob job = LeanJob(kCount);
  job.gradient = {Put(Floats(kCount))};
  job.second_moment = Encode(Floats(kCount, 1), DType::kLog8);
  const StepState* state = Put(std::vector<StepState>(1));
  for (int step = 0; step < 100; ++step) kernels().Update(stream(), {job}, state);
  EXPECT_NEAR(Mean(Decode(job.second_moment, kCount)), std::pow(0.999, 100), 5e-3);
}

TEST_P(CodecTest, AnUpdateDoesNotDependOnWhereItIsCut) {
  constexpr int64_t kCount = 70'001;
  constexpr int64_t kCut = 37 * kBlockElements;
  UpdateJob whole = LeanJob(kCount);
  UpdateJob head = LeanJob(kCount);
  whole.gradient = head.gradient = {Put(Random(kCount, 4))};
  const UpdateJob tail = {.gradient = head.gradient + kCut,
                          .weight = head.weight + kCut,
                          .first_moment = head.first_moment + kCut,
                          .second_moment = head.second_moment + kCut,
                          .steps = Put(std::vector<int64_t>(1)),
                          .count = kCount - kCut,
                          .first = kCut};
  head.count = kCut;
  const StepState* state = Put(std::vector<StepState>(1));
  for (int step = 0; step < 2; ++step) kernels().Update(stream(), {whole, head, tail}, state);
  for (const auto array :
       {&UpdateJob::weight, &UpdateJob::first_moment, &UpdateJob::second_moment}) {
    EXPECT_TRUE(BytesAt(whole.*array, kCount) == BytesAt(head.*array, kCount));
  }
}

// Neighbours' gradients differ by up to 1,000 times, which a linear code would not survive.
TEST_P(CodecTest, EightBitAdamFollowsTheExactOne) {
  constexpr int64_t kCount = 1027;
  UpdateJob coded = LeanJob(kCount);
  coded.weight = {Put(Floats(kCount))};
  UpdateJob exact = LeanJob(kCount);
  for (const auto array :
       {&UpdateJob::weight, &UpdateJob::first_moment, &UpdateJob::second_moment}) {
    exact.*array = {Put(Floats(kCount))};
  }
  const StepState* state = Put(std::vector<StepState>(1));
  constexpr int kSteps = 50;
  for (int step = 0; step < kSteps; ++step) {
    Floats gradient = Random(kCount, step);
    for (int64_t i = 0; i < kCount; ++i) gradient[i] *= std::pow(0.1F, static_cast<float>(i % 4));
    coded.gradient = exact.gradient = {Put(gradient)};
    kernels().Update(stream(), {coded, exact}, state);
  }
  const Floats moved = Decode(coded.weight, kCount);
  const Floats expected = Decode(exact.weight, kCount);
  std::array<double, 4> errors = {};
  std::array<double, 4> squares = {};
  for (int64_t i = 0; i < kCount; ++i) {
    errors[i % 4] += std::pow(moved[i] - expected[i], 2);
    squares[i % 4] += std::pow(expected[i], 2);
  }
  for (int size = 0; size < 4; ++size)
    EXPECT_LT(std::sqrt(errors[size] / squares[size]), 0.15) << size;
}

TEST_P(CodecTest, LionGivesZeroTheSignThatItIsTold) {
  for (const int8_t sign : std::to_array<int8_t>({-1, 0, 1})) {
    UpdateJob job = LeanJob(3);
    job.hyper = {.algorithm = Algorithm::kLion, .learning_rate = 0.5, .zero_sign = sign};
    job.gradient = {Put(Floats{-1e-3, 0, 5})};
    kernels().Update(stream(), {job}, Put(std::vector<StepState>(1)));
    EXPECT_THAT(Decode(job.weight, 3), testing::ElementsAre(1.5, 1 - 0.5 * sign, 0.5));
  }
}

INSTANTIATE_TEST_SUITE_P(All, CodecTest, testing::ValuesIn(Targets()), NameOfTarget);

}  // namespace
}  // namespace shardline
