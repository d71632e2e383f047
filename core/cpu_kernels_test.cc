#include "core/cpu_kernels.h"

#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "core/cpu_stream.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::vector<float> Random(int64_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

uint16_t ToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

float FromBFloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// torch.optim's documented formulas, in double.
struct ReferenceElement {
  void Update(const Hyperparameters& h, double gradient, int step) {
    if (h.maximize) gradient = -gradient;
    if (h.algorithm == Algorithm::kAdamW) {
      weight *= 1 - h.learning_rate * h.weight_decay;
    } else {
      gradient += h.weight_decay * weight;
    }
    if (h.algorithm == Algorithm::kSgd) {
      first = step == 1 ? gradient : h.momentum * first + (1 - h.dampening) * gradient;
      weight -= h.learning_rate * (h.nesterov ? gradient + h.momentum * first : first);
      return;
    }
    first = h.beta1 * first + (1 - h.beta1) * gradient;
    second = h.beta2 * second + (1 - h.beta2) * gradient * gradient;
    const double mean = h.bias_correction ? first / (1 - std::pow(h.beta1, step)) : first;
    const double square = h.bias_correction ? second / (1 - std::pow(h.beta2, step)) : second;
    weight -= h.learning_rate * mean / (std::sqrt(square) + h.epsilon);
  }

  double weight;
  double first = 0;
  double second = 0;
};

class CpuKernelsTest : public testing::TestWithParam<VectorOps> {
 protected:
  std::unique_ptr<Stream> stream_ = MakeInlineStream();
  std::unique_ptr<Kernels> kernels_ = MakeCpuKernels(GetParam(), 3);
};

TEST_P(CpuKernelsTest, ConvertRoundsToNearestEven) {
  std::vector<float> values = Random(1001, 1);
  values.insert(values.end(), {257, 259, 2049, 2051, 65519, 65520, 1e-7F, 3e-8F, -kInfinity});
  const int64_t count = std::ssize(values);
  std::vector<uint16_t> brain(count);
  std::vector<uint16_t> half(count);
  kernels_->Convert(*stream_, {{{values.data()}, {brain.data(), DType::kBFloat16}, count},
                               {{values.data()}, {half.data(), DType::kFloat16}, count}});
  for (int64_t i = 0; i < count; ++i) {
    EXPECT_EQ(brain[i], ToBFloat16(values[i])) << values[i];
    EXPECT_EQ(half[i], std::bit_cast<uint16_t>(static_cast<_Float16>(values[i]))) << values[i];
  }
}

TEST_P(CpuKernelsTest, ConvertScalesAddsAndZeroesOnlyItsRange) {
  std::vector<float> from = {1, 2, 3};
  std::vector<float> to = {10, 10, 10, 10, 10, 10};
  kernels_->Convert(*stream_, {{{from.data()}, {to.data()}, 3, 0.5, true}, {{}, {&to[4]}, 1}});
  EXPECT_THAT(to, ElementsAre(10.5, 11, 11.5, 10, 0, 10));
}

TEST_P(CpuKernelsTest, SumAddsRowsInOrderAndSquaresTheResult) {
  for (const int64_t count : {0, 1, 63, 65, 140001}) {
    std::vector<float> rows = Random(3 * count, count);
    std::vector<float> to(count + 1, 2);
    double squares = 5;
    kernels_->Sum(*stream_, {{{rows.data()}, count, 3, to.data(), count, 0.25, true, &squares}});
    std::vector<float> expected(count + 1, 2);
    double expected_squares = 0;
    for (int64_t i = 0; i < count; ++i) {
      expected[i] += (rows[i] + rows[count + i] + rows[2 * count + i]) * 0.25F;
      expected_squares += double{expected[i]} * expected[i];
    }
    EXPECT_EQ(to, expected);
    EXPECT_NEAR(squares, expected_squares, 1e-6 * expected_squares);
  }
}

TEST_P(CpuKernelsTest, SquaresDoNotDependOnThreadsOrOnCutsBetweenBlocks) {
  constexpr int64_t kCount = 200003;
  constexpr int64_t kCut = 777 * kBlockElements;
  std::vector<float> row = Random(kCount, 2);
  std::vector<float> to(kCount);
  double whole = 0;
  double alone = 0;
  double cut = 0;
  kernels_->Sum(*stream_, {{{row.data()}, 0, 1, to.data(), kCount, 1, false, &whole}});
  MakeCpuKernels(GetParam(), 1)
      ->Sum(*stream_, {{{row.data()}, 0, 1, to.data(), kCount, 1, false, &alone}});
  kernels_->Sum(*stream_, {{{row.data()}, 0, 1, to.data(), kCut, 1, false, &cut}});
  kernels_->Sum(*stream_, {{{&row[kCut]}, 0, 1, &to[kCut], kCount - kCut, 1, false, &cut, true}});
  EXPECT_EQ(whole, alone);
  EXPECT_NEAR(whole, cut, 1e-13 * whole);
}

TEST_P(CpuKernelsTest, OneInfinityAnywhereShowsInTheSquares) {
  for (int bad = 0; bad < 70; ++bad) {
    std::vector<uint16_t> row(70, 0);
    row[bad] = 0x7C00;
    std::vector<float> to(70);
    double squares = 0;
    kernels_->Sum(*stream_,
                  {{{row.data(), DType::kFloat16}, 0, 1, to.data(), 70, 1, false, &squares}});
    EXPECT_FALSE(std::isfinite(squares)) << bad;
  }
}

TEST_P(CpuKernelsTest, UpdateFollowsTheFormulas) {
  constexpr int64_t kCount = 131;
  for (const Hyperparameters& hyper : std::vector<Hyperparameters>{
           {Algorithm::kAdamW, 0.1, 0.2},
           {.algorithm = Algorithm::kAdam, .weight_decay = 0.2, .maximize = true},
           {.algorithm = Algorithm::kAdam, .bias_correction = false},
           {Algorithm::kSgd, 0.1, 0.2},
           {.algorithm = Algorithm::kSgd, .learning_rate = 0.1, .momentum = 0.9, .dampening = 0.3},
           {.algorithm = Algorithm::kSgd, .momentum = 0.9, .nesterov = true}}) {
    std::vector<float> weight = Random(kCount, 3);
    std::vector<float> first(kCount);
    std::vector<float> second(kCount);
    std::vector<ReferenceElement> reference(weight.begin(), weight.end());
    std::vector<float> expected(kCount);
    const bool plain = hyper.algorithm == Algorithm::kSgd && hyper.momentum == 0;
    const StepState state{.gradient_scale = 0.5};
    int64_t steps = 0;
    for (int step = 1; step <= 3; ++step) {
      const std::vector<float> gradient = Random(kCount, 10 + step);
      kernels_->Update(*stream_,
                       {{hyper,
                         gradient.data(),
                         {weight.data()},
                         nullptr,
                         plain ? nullptr : first.data(),
                         second.data(),
                         &steps,
                         kCount}},
                       &state);
      for (int64_t i = 0; i < kCount; ++i) {
        reference[i].Update(hyper, 0.5 * gradient[i], step);
        expected[i] = static_cast<float>(reference[i].weight);
      }
    }
    EXPECT_THAT(weight, Pointwise(FloatNear(2e-6), expected));
    EXPECT_EQ(steps, plain ? 0 : 3);
  }
}

TEST_P(CpuKernelsTest, MasterKeepsSmallUpdatesAndYieldsToWrites) {
  std::vector<uint16_t> weight(2, ToBFloat16(256));
  std::vector<float> master(2, 0);
  const std::vector<float> gradient(2, -0.25);
  const StepState state;
  int64_t steps = 0;
  const UpdateJob job{.hyper = {Algorithm::kSgd, 1},
                      .gradient = gradient.data(),
                      .weight = {weight.data(), DType::kBFloat16},
                      .master = master.data(),
                      .steps = &steps,
                      .count = 2};
  for (int step = 0; step < 3; ++step) kernels_->Update(*stream_, {job}, &state);
  EXPECT_THAT(master, Each(256.75));
  EXPECT_THAT(weight, Each(ToBFloat16(256)));

  weight[1] = ToBFloat16(2);
  kernels_->Update(*stream_, {job}, &state);
  EXPECT_THAT(master, ElementsAre(257, 2.25));
  EXPECT_EQ(FromBFloat16(weight[1]), 2.25);

  weight[0] = ToBFloat16(-1);
  kernels_->Refresh(*stream_, {job.weight, master.data(), 2});
  EXPECT_THAT(master, ElementsAre(-1, 2.25));
}

TEST_P(CpuKernelsTest, SkippedStepChangesNothing) {
  float weight = 1;
  float first = 2;
  float second = 3;
  int64_t steps = 4;
  const StepState state{.skipped = 1};
  kernels_->Update(*stream_, {{{}, &kInfinity, {&weight}, nullptr, &first, &second, &steps, 1}},
                   &state);
  EXPECT_THAT((std::vector<float>{weight, first, second}), ElementsAre(1, 2, 3));
  EXPECT_EQ(steps, 4);
}

INSTANTIATE_TEST_SUITE_P(All, CpuKernelsTest, testing::ValuesIn(SupportedVectorOps()),
                         [](const auto& info) { return info.param.instruction_set; });

}  // namespace
}  // namespace shardline
