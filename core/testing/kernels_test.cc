// What every device's kernels must do.

#include <bit>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "core/cpu/cpu_kernels.h"
#include "core/cpu/cpu_stream.h"
#include "core/kernels/exact_sum.h"
#include "core/testing/kernels_fixture.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

// torch.optim's documented formulas, in double.
struct ReferenceElement {
  void Update(const Hyperparameters& h, double gradient, int step) {
    if (h.maximize) gradient = -gradient;
    if (h.algorithm == Algorithm::kAdamW || h.algorithm == Algorithm::kLion) {
      weight *= 1 - h.learning_rate * h.weight_decay;
    } else {
      gradient += h.weight_decay * weight;
    }
    if (h.algorithm == Algorithm::kSgd) {
      first = step == 1 ? gradient : h.momentum * first + (1 - h.dampening) * gradient;
      weight -= h.learning_rate * (h.nesterov ? gradient + h.momentum * first : first);
      return;
    }
    if (h.algorithm == Algorithm::kLion) {
      weight -= std::copysign(h.learning_rate, h.beta1 * first + (1 - h.beta1) * gradient);
      first = h.beta2 * first + (1 - h.beta2) * gradient;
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

TEST_P(KernelsTest, ConvertRoundsToNearestEven) {
  Floats values = Random(5001, 1);
  values.insert(values.end(), {257, 259, 2049, 2051, 65519, 65520, 1e-7F, 3e-8F, -kInfinity});
  const int64_t count = std::ssize(values);
  uint16_t* brain = Put(Halves(count));
  uint16_t* half = Put(Halves(count));
  kernels().Convert(stream(), {{{Put(values)}, {brain, DType::kBFloat16}, count},
                               {{Put(values)}, {half, DType::kFloat16}, count}});
  Halves expected_brain;
  Halves expected_half;
  for (const float value : values) {
    expected_brain.push_back(ToBFloat16(value));
    expected_half.push_back(std::bit_cast<uint16_t>(static_cast<_Float16>(value)));
  }
  EXPECT_EQ(Get(brain, count), expected_brain);
  EXPECT_EQ(Get(half, count), expected_half);
}

TEST_P(KernelsTest, ConvertTakesRowsAStrideApart) {
  constexpr int kRows = 3;
  for (const int64_t count : {5, 4096, 9001}) {
    const int64_t from_stride = count + 3;
    const int64_t to_stride = count + 8;
    const Floats values = Random(kRows * from_stride, 1);
    Floats expected(kRows * to_stride, 7);
    float* to = Put(expected);
    kernels().Convert(stream(),
                      {{{Put(values)}, {to}, count, 1, false, kRows, from_stride, to_stride},
                       {{}, {to + count}, 2, 1, false, kRows, from_stride, to_stride}});
    for (int row = 0; row < kRows; ++row) {
      std::fill_n(std::copy_n(&values[row * from_stride], count, &expected[row * to_stride]), 2, 0);
    }
    EXPECT_EQ(Get(to, kRows * to_stride), expected) << count;
  }
}

TEST_P(KernelsTest, ConvertScalesAddsAndZeroesOnlyItsRange) {
  float* to = Put(Floats(6, 10));
  kernels().Convert(stream(), {{{Put(Floats{1, 2, 3})}, {to}, 3, 0.5, true}, {{}, {to + 4}, 1}});
  kernels().Convert(stream(), {});
  EXPECT_THAT(Get(to, 6), ElementsAre(10.5, 11, 11.5, 10, 0, 10));
}

TEST_P(KernelsTest, ManyJobsOfAnyLengthAndAlignment) {
  constexpr int kJobs = 300;
  const Floats values = Random(400'000, 4);
  float* from = Put(values);
  float* packed = Put(Floats(values.size(), 7));
  float* summed = Put(Floats(values.size(), 7));
  float* weights = Put(Floats(values.size(), 7));
  float* moments = Put(Floats(values.size(), 0));
  double* squares = Put(std::vector<double>(kJobs, 5));
  int64_t* steps = Put(std::vector<int64_t>(kJobs, 0));

  std::vector<ConvertJob> converts;
  std::vector<SumJob> sums;
  std::vector<UpdateJob> updates;
  Floats expected(values.size(), 7);
  std::vector<double> expected_squares(kJobs);
  std::mt19937 random(5);
  for (int64_t job = 0, at = 0; job < kJobs; ++job) {
    const auto count = static_cast<int64_t>(job % 10 == 0 ? 8191 + random() % 3 : random() % 70);
    converts.push_back({{from + at}, {packed + at}, count, 1, true});
    sums.push_back({{from + at}, 0, 1, {summed + at}, count, 1, true, squares + job});
    updates.push_back(
        {{.algorithm = Algorithm::kSgd, .learning_rate = 1, .maximize = true, .momentum = 0.5},
         {from + at},
         {weights + at},
         nullptr,
         {moments + at},
         {},
         steps + job,
         count});
    for (int64_t i = at; i < at + count; ++i) {
      expected[i] += values[i];
      expected_squares[job] += double{expected[i]} * expected[i];
    }
    at += count + 1;
  }
  kernels().Convert(stream(), converts);
  kernels().Sum(stream(), sums);
  kernels().Update(stream(), updates, Put(std::vector<StepState>(1)));
  for (float* result : {packed, summed, weights}) {
    EXPECT_TRUE(Get(result, std::ssize(values)) == expected);
  }
  EXPECT_THAT(Get(squares, kJobs), Pointwise(testing::DoubleNear(0.1), expected_squares));
  EXPECT_THAT(Get(steps, kJobs), Each(1));
}

TEST_P(KernelsTest, SumAddsRowsInOrderAndSquaresTheResult) {
  for (const int64_t count : {0, 1, 63, 65, 8192, 140001}) {
    const Floats rows = Random(3 * count, count);
    Floats expected(count + 1, 2);
    float* to = Put(expected);
    double* squares = PutSquares(5);
    kernels().Sum(stream(), {{{Put(rows)}, count, 3, {to}, count, 0.25, true, squares}});
    double expected_squares = 0;
    for (int64_t i = 0; i < count; ++i) {
      expected[i] += (rows[i] + rows[count + i] + rows[2 * count + i]) * 0.25F;
      expected_squares += double{expected[i]} * expected[i];
    }
    EXPECT_EQ(Get(to, count + 1), expected);
    EXPECT_NEAR(Get(squares, 1)[0], expected_squares, 1e-6 * expected_squares);
  }
}

TEST_P(KernelsTest, SquaresDoNotDependOnThreadsOrOnCutsBetweenBlocks) {
  constexpr int64_t kCount = 200003;
  constexpr int64_t kCut = 777 * kBlockElements;
  float* row = Put(Random(kCount, 2));
  float* to = Put(Floats(kCount));
  double* squares = Put(std::vector<double>(3));
  const auto& ops = GetParam().ops;
  const std::unique_ptr<Kernels> alone = ops ? MakeCpuKernels(*ops, 1) : nullptr;
  kernels().Sum(stream(), {{{row}, 0, 1, {to}, kCount, 1, false, squares}});
  (alone ? *alone : kernels()).Sum(stream(), {{{row}, 0, 1, {to}, kCount, 1, false, squares + 1}});
  kernels().Sum(stream(), {{{row}, 0, 1, {to}, kCut, 1, false, squares + 2}});
  kernels().Sum(stream(),
                {{{row + kCut}, 0, 1, {to + kCut}, kCount - kCut, 1, false, squares + 2, true}});
  const std::vector<double> results = Get(squares, 3);
  EXPECT_EQ(results[0], results[1]);
  EXPECT_NEAR(results[0], results[2], 1e-13 * results[0]);
}

TEST_P(KernelsTest, OneInfinityAnywhereShowsInTheSquares) {
  constexpr int kCount = 4096 + 70;
  for (int bad = 0; bad < kCount; bad += bad < 4000 ? 61 : 3) {
    Halves row(kCount, 0);
    row[bad] = 0x7C00;
    double* squares = PutSquares();
    kernels().Sum(
        stream(),
        {{{Put(row), DType::kFloat16}, 0, 1, {Put(Floats(kCount))}, kCount, 1, false, squares}});
    EXPECT_FALSE(std::isfinite(Get(squares, 1)[0])) << bad;
  }
}

TEST_P(KernelsTest, TotalFeedsTheDecision) {
  double* total = PutSquares(-1);
  StepState* state = Put(std::vector<StepState>{{.loss_scale = 2}});
  kernels().Total(stream(), Put(std::vector<double>(1600, 0.25)), 1600, 1, total);
  kernels().Decide(stream(), total, {.max_norm = 5}, state);
  const StepState decided = Get(state, 1)[0];
  EXPECT_EQ(decided.gradient_norm, 10);
  EXPECT_NEAR(decided.gradient_scale, 0.25, 1e-6);
  EXPECT_EQ(decided.skipped, 0);
}

TEST_P(KernelsTest, ASumInOrderDoesNotDependOnWhichRowsCameTogether) {
  constexpr int64_t kCount = 4096 + 132;
  const Floats rows = Random(6 * kCount, 5);
  Floats expected(kCount);
  for (size_t i = 0; i < rows.size(); ++i) expected[i % kCount] += rows[i];
  for (const int together : {1, 2, 3, 6}) {
    float* first = Put(rows);
    float* sum = Put(Floats(kCount, 7));
    for (int row = 0; row < 6; row += together) {
      kernels().Sum(stream(), {{.first_row = {first + row * kCount},
                                .row_stride = kCount,
                                .rows = together,
                                .to = {sum},
                                .count = kCount,
                                .add = row > 0,
                                .squares = PutSquares(),
                                .in_order = true}});
    }
    EXPECT_EQ(Get(sum, kCount), expected) << together;
  }
}

TEST_P(KernelsTest, ExactSquaresDoNotDependOnTheCuts) {
  constexpr int64_t kCount = 70'013;
  Floats values = Random(kCount, 6);
  double expected = 0;
  for (int64_t i = 0; i < kCount; ++i) {
    values[i] = std::ldexp(values[i], static_cast<int>(i / kBlockElements % 130) - 75);
    expected += double{values[i]} * values[i];
  }
  const auto sum = [&](int64_t piece) {
    const float* data = Put(values);
    double* limbs = Put(std::vector<double>(kLimbs + 1));
    for (int64_t at = kCount / piece * piece; at >= 0; at -= piece) {
      kernels().AddSquares(stream(), data + at, std::min(piece, kCount - at), limbs);
    }
    kernels().Total(stream(), limbs, kLimbs, 1, limbs + kLimbs);
    return Get(limbs, kLimbs + 1);
  };
  const std::vector<double> whole = sum(2048 * kBlockElements);
  EXPECT_NEAR(whole.back() / expected, 1, 1e-6);
  EXPECT_EQ(sum(37 * kBlockElements), whole);
  values[77] = -std::numeric_limits<float>::infinity();
  EXPECT_FALSE(std::isfinite(sum(500 * kBlockElements).back()));
}

TEST_P(KernelsTest, UpdateFollowsTheFormulas) {
  constexpr int64_t kCount = 4096 + 131;
  for (const Hyperparameters& hyper : std::vector<Hyperparameters>{
           {Algorithm::kAdamW, 0.1, 0.2},
           {.algorithm = Algorithm::kAdam, .weight_decay = 0.2, .maximize = true},
           {.algorithm = Algorithm::kAdam, .bias_correction = false},
           {Algorithm::kLion, 0.1, 0.2},
           {Algorithm::kSgd, 0.1, 0.2},
           {.algorithm = Algorithm::kSgd, .learning_rate = 0.1, .momentum = 0.9, .dampening = 0.3},
           {.algorithm = Algorithm::kSgd, .momentum = 0.9, .nesterov = true}}) {
    Floats expected = Random(kCount, 3);
    std::vector<ReferenceElement> reference(expected.begin(), expected.end());
    const bool plain = hyper.algorithm == Algorithm::kSgd && hyper.momentum == 0;
    float* weight = Put(expected);
    UpdateJob job = {.hyper = hyper,
                     .weight = {weight},
                     .first_moment = {plain ? nullptr : Put(Floats(kCount))},
                     .second_moment = {Put(Floats(kCount))},
                     .steps = Put(std::vector<int64_t>(1)),
                     .count = kCount};
    for (int step = 1; step <= 3; ++step) {
      const Floats gradient = Random(kCount, 10 + step);
      job.gradient = {Put(gradient)};
      kernels().Update(stream(), {job}, Put(std::vector<StepState>{{.gradient_scale = 0.5}}));
      for (int64_t i = 0; i < kCount; ++i) {
        reference[i].Update(hyper, 0.5 * gradient[i], step);
        expected[i] = static_cast<float>(reference[i].weight);
      }
    }
    EXPECT_THAT(Get(weight, kCount), Pointwise(FloatNear(2e-6), expected));
    EXPECT_EQ(Get(job.steps, 1)[0], plain ? 0 : 3);
  }
}

TEST_P(KernelsTest, InfiniteWeightStaysWithoutCoupledDecay) {
  for (const Hyperparameters& hyper :
       std::vector<Hyperparameters>{{Algorithm::kAdamW, 0.1, 0.2},
                                    {Algorithm::kAdam},
                                    {.algorithm = Algorithm::kSgd, .momentum = 0.9}}) {
    float* values = Put(Floats{0, -kInfinity, 0, 0});
    int64_t* steps = Put(std::vector<int64_t>(1));
    kernels().Update(
        stream(), {{hyper, {values}, {values + 1}, nullptr, {values + 2}, {values + 3}, steps, 1}},
        Put(std::vector<StepState>(1)));
    EXPECT_THAT(Get(values + 1, 3), ElementsAre(-kInfinity, 0, 0));
  }
}

TEST_P(KernelsTest, AssignedWeightsAreExact) {
  const Floats assigned = {-kInfinity, 1, 1e-9};
  float* weight = Put(Floats{-kInfinity, kInfinity, 1});
  kernels().Update(stream(),
                   {{.hyper = {Algorithm::kAssign},
                     .gradient = {Put(assigned)},
                     .weight = {weight},
                     .steps = Put(std::vector<int64_t>(1)),
                     .count = 3}},
                   Put(std::vector<StepState>{{.gradient_scale = 0.5}}));
  EXPECT_EQ(Get(weight, 3), assigned);
}

TEST_P(KernelsTest, MasterKeepsSmallUpdatesAndYieldsToWrites) {
  constexpr int64_t kCount = 4097;
  uint16_t* weight = Put(Halves(kCount, ToBFloat16(256)));
  float* master = Put(Floats(kCount, 0));
  const StepState* state = Put(std::vector<StepState>(1));
  const UpdateJob job{.hyper = {Algorithm::kSgd, 1},
                      .gradient = {Put(Floats(kCount, -0.25))},
                      .weight = {weight, DType::kBFloat16},
                      .master = master,
                      .steps = Put(std::vector<int64_t>(1)),
                      .count = kCount};
  for (int step = 0; step < 3; ++step) kernels().Update(stream(), {job}, state);
  EXPECT_THAT(Get(master, kCount), Each(256.75));
  EXPECT_THAT(Get(weight, kCount), Each(ToBFloat16(256)));

  kernels().Copy(stream(), Put(Halves{ToBFloat16(2)}), weight + 1, 2);
  kernels().Update(stream(), {job}, state);
  EXPECT_THAT(Get(master, 2), ElementsAre(257, 2.25));
  EXPECT_EQ(Get(weight, 2)[1], ToBFloat16(2.25));

  kernels().Copy(stream(), Put(Halves{ToBFloat16(-1)}), weight, 2);
  kernels().Refresh(stream(), {job.weight, master, kCount});
  EXPECT_THAT(Get(master, 3), ElementsAre(-1, 2.25, 257));
}

TEST_P(KernelsTest, SkippedStepChangesNothing) {
  float* values = Put(Floats{kInfinity, 1, 2, 3});
  int64_t* steps = Put(std::vector<int64_t>{4});
  kernels().Update(stream(),
                   {{{}, {values}, {values + 1}, nullptr, {values + 2}, {values + 3}, steps, 1}},
                   Put(std::vector<StepState>{{.skipped = 1}}));
  EXPECT_THAT(Get(values + 1, 3), ElementsAre(1, 2, 3));
  EXPECT_EQ(Get(steps, 1)[0], 4);
}

// It needs 17 GiB. gpu_check runs it, and --gtest_also_run_disabled_tests does elsewhere.
TEST_P(KernelsTest, DISABLED_IndicesHave64Bits) {
  constexpr int64_t kCount = (int64_t{1} << 31) + 4099;
  const Buffer gradient = *test_->device().Allocate(4 * kCount, "a test");
  const Buffer weight = *test_->device().Allocate(4 * kCount, "a test");
  kernels().Fill(stream(), gradient.data(), 0x40, 4 * kCount);
  const auto value = std::bit_cast<float>(0x40404040);
  double* squares = PutSquares();
  kernels().Sum(stream(), {{{gradient.data()}, 0, 1, {weight.data()}, kCount, 1, false, squares}});
  kernels().Convert(stream(), {{{gradient.data()}, {weight.data()}, kCount, 1, true}});
  kernels().Update(stream(),
                   {{.hyper = {Algorithm::kSgd, 4},
                     .gradient = {gradient.data()},
                     .weight = {weight.data()},
                     .steps = Put(std::vector<int64_t>(1)),
                     .count = kCount}},
                   Put(std::vector<StepState>(1)));
  EXPECT_THAT(Get(weight.as<float>() + kCount - 9000, 9000), Each(-2 * value));
  EXPECT_NEAR(Get(squares, 1)[0] / kCount, value * value, 1e-5);
}

INSTANTIATE_TEST_SUITE_P(All, KernelsTest, testing::ValuesIn(Targets()), NameOfTarget);

}  // namespace
}  // namespace shardline
