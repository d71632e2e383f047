#include "zero/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "comm/testing/test_ranks.h"
#include "core/base/test_matchers.h"
#include "core/base/test_setups.h"
#include "gtest/gtest.h"
#include "zero/layout/test_options.h"
#include "zero/test_rank.h"

namespace shardline {
namespace {

using Arrivals = std::vector<std::pair<int, Floats>>;

// A rank's gradients in one pass: shuffled, some missing and some twice.
Arrivals RandomArrivals(const std::vector<int64_t>& sizes, int seed) {
  std::mt19937 random(seed);
  Arrivals arrivals;
  for (int index = 0; index < std::ssize(sizes); ++index) {
    for (auto times = (random() % 4 + 1) / 2; times > 0; --times) {
      Floats& values = arrivals.emplace_back(index, sizes[index]).second;
      for (float& value : values) value = std::normal_distribution<float>()(random);
    }
  }
  std::ranges::shuffle(arrivals, random);
  return arrivals;
}

// Subtracts the clipped average of `passes` from `weights`. Returns the norm before clipping.
double ReferenceStep(const std::vector<Arrivals>& passes, int ranks, std::vector<Floats>& weights) {
  std::vector<std::vector<double>> mean;
  mean.reserve(weights.size());
  for (const Floats& weight : weights) mean.emplace_back(weight.size());
  for (const Arrivals& pass : passes) {
    for (const auto& [index, values] : pass) {
      for (size_t i = 0; i < values.size(); ++i) mean[index][i] += double{values[i]} / ranks;
    }
  }
  double squares = 0;
  for (const auto& m : mean) squares = std::inner_product(m.begin(), m.end(), m.begin(), squares);
  const double clip = std::min(1.0, 20 / std::sqrt(squares));
  for (size_t index = 0; index < weights.size(); ++index) {
    for (size_t i = 0; i < weights[index].size(); ++i) {
      weights[index][i] -= static_cast<float>(clip * mean[index][i]);
    }
  }
  return std::sqrt(squares);
}

// On GPUs, kShared stands for symmetric memory. A lone rank makes no collectives on that path.
enum class Path : uint8_t { kShared, kCopied, kLibrary };

class EngineTest : public testing::TestWithParam<std::tuple<DeviceKind, int, int, Path, Tier>> {};

TEST_P(EngineTest, AnyArrivalOrderGivesTheAverage) {
  const auto [kind, stage, ranks, path, tier] = GetParam();
  const std::vector<int64_t> sizes = {35, 1001, 7, 450, 193, 64, 777};
  EngineOptions options = TestOptions(stage, sizes);
  options.set_share_memory(path == Path::kShared && kind == DeviceKind::kQueuedCpu);
  options.set_force_collectives(path != Path::kShared);
  options.set_reduction(path == Path::kLibrary ? EngineOptions::LIBRARY : EngineOptions::ORDERED);
  options.set_predivide_factor(path == Path::kLibrary && ranks == 3 ? 4 : 1);
  options.set_persistence_threshold(64);
  options.set_persistence_total(1000);
  options.set_prefetch_size(1300);
  options.set_max_norm(20);
  options.set_passes(ranks == 2 && path == Path::kCopied ? 1 : 2);  // It is only a forecast.
  const bool shares = path == Path::kShared;
  Offload(options, tier, stage == 3 && !shares ? tier : Tier::DEVICE);
  options.mutable_params(3)->set_trainable(false);
  const bool gathers_in_backward = kind != DeviceKind::kQueuedCpu || path == Path::kShared;

  RunRanks({.size = ranks, .kind = kind, .symmetric_memory = path == Path::kShared},
           [&](Group group, TestDevice& test, int rank) {
             TestRank engine(options, std::move(group), test);
             std::vector<Floats> weights;
             weights.reserve(sizes.size());
             for (const int64_t size : sizes) weights.emplace_back(size, 1);
             for (int step = 0; step < (stage < 2 ? 5 : 4); ++step) {
               const int passes = step == 4 ? 4 : 1 + step % 2;
               std::vector<Arrivals> all;
               all.reserve(static_cast<size_t>(passes) * ranks);
               for (int i = 0; i < passes * ranks; ++i)
                 all.push_back(RandomArrivals(sizes, 100 * step + i));
               engine.Halve(P(step));
               for (float& value : weights[step]) value /= 2;
               for (int pass = 0; pass < passes; ++pass) {
                 EXPECT_OK(engine->BeginForward());
                 for (int index = 0; index < std::ssize(sizes); index += step == 2 ? 2 : 1) {
                   engine.ExpectWeight(P(index), weights[index]);
                 }
                 // Step 3 has no pass that is called the last, and step 4 has two.
                 const bool last = step == 4 ? pass % 2 == 1 : pass == passes - 1 && step != 3;
                 ASSERT_OK(engine->BeginBackward(last));
                 // Gathers come in one order, but at other places among each rank's gradients.
                 const Arrivals& own = all[pass * ranks + rank];
                 for (int i = 0; i < 2 * std::ssize(sizes); ++i) {
                   if (i < std::ssize(own)) {
                     ASSERT_OK(engine.Reduce(P(own[i].first), own[i].second));
                   }
                   if (gathers_in_backward && i % 2 == 1)
                     engine.ExpectWeight(P(i / 2), weights[i / 2]);
                 }
                 ASSERT_OK(engine->EndBackward());
               }
               const absl::StatusOr<StepState> state = engine.Sgd();
               ASSERT_OK(state);
               EXPECT_NEAR(state->gradient_norm, ReferenceStep(all, ranks, weights), 1e-4);
             }
             for (int index = 0; index < std::ssize(sizes); ++index) {
               engine.ExpectWeight(P(index), weights[index]);
             }
             EXPECT_OK(engine.Sgd());
           });
}

std::string CaseName(const testing::TestParamInfo<EngineTest::ParamType>& info) {
  const auto [kind, stage, ranks, path, tier] = info.param;
  return absl::StrCat(NameOf(kind), "Stage", stage, "Ranks", ranks, "Path", static_cast<int>(path),
                      Tier_Name(tier));
}

std::vector<DeviceKind> Kinds() {
  return {DeviceKind::kQueuedCpu, DeviceKind::kSimulated, DeviceKind::kGpu};
}

INSTANTIATE_TEST_SUITE_P(
    All, EngineTest,
    testing::ValuesIn(Setups(Kinds(), std::vector{0, 1, 2, 3}, std::vector{1, 2, 3},
                             std::vector{Path::kShared, Path::kCopied, Path::kLibrary},
                             std::vector{Tier::DEVICE})),
    CaseName);
INSTANTIATE_TEST_SUITE_P(Offloaded, EngineTest,
                         testing::ValuesIn(Setups(Kinds(), std::vector{1, 3}, std::vector{1, 3},
                                                  std::vector{Path::kShared, Path::kLibrary},
                                                  std::vector{Tier::HOST, Tier::DISK})),
                         CaseName);

TEST(Engine, PlanLearnsTheOrderOfUsesAndGradients) {
  EngineOptions options = TestOptions(3, {256, 256, 256, 256});
  options.set_prefetch_size(512);
  RunRanks({2}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(options, std::move(group), test);
    EXPECT_THAT(engine->planning().plan().reduce_order(), testing::ElementsAre(3, 2, 1, 0));
    for (int step = 0; step < 2; ++step) {
      EXPECT_OK(engine->BeginForward());
      for (const int index : {2, 0, 1}) engine.ExpectWeight(P(index), Floats(256, 1));
      ASSERT_OK(engine->BeginBackward(true));
      for (const int index : {1, 0, 2}) ASSERT_OK(engine.Reduce(P(index), Floats(256)));
      ASSERT_OK(engine.Sgd());
      EXPECT_THAT(engine->planning().plan().gather_order(), testing::ElementsAre(2, 0, 1));
      EXPECT_THAT(engine->planning().plan().reduce_order(), testing::ElementsAre(3, 1, 0, 2));
      // One weight, and two more ahead.
      EXPECT_EQ(engine->planning().peaks().gathered_bytes, 3 * 256 * 4);
    }
  });
}

TEST(Engine, AGradientThatComesTwiceWaitsOnlyIfThePoolHasRoom) {
  EngineOptions options = TestOptions(2, {4096, 64, 256, 256});
  options.set_reduce_bucket_size(256);
  RunRanks({2}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(options, std::move(group), test);
    ASSERT_OK(engine->BeginBackward(true));
    for (const int index : {0, 1, 3, 2, 1, 0}) {
      ASSERT_OK(engine.Reduce(P(index), Floats(options.params(index).numel())));
    }
    ASSERT_OK(engine.Sgd());
    EXPECT_THAT(engine->planning().plan().reduce_order(), testing::ElementsAre(0, 3, 2, 1));
  });
}

TEST(Engine, NamesWhatRanksDisagreeOn) {
  EngineOptions options = TestOptions(3, {200, 200});
  options.set_share_memory(true);
  RunRanks({2}, [&](Group group, TestDevice& test, int rank) {
    TestRank engine(options, std::move(group), test);
    EXPECT_THAT(engine.Sgd(rank), FailsWith("of rank 1 differ"));
    if (rank == 1) engine.Halve(P(1));
    EXPECT_THAT(engine.Sgd(), FailsWith("'p1' was written on rank 1 but not on rank 0"));
    if (rank == 0) engine.Halve(P(1));
    EXPECT_OK(engine.Sgd());
  });
}

TEST(Engine, RefusesMisuse) {
  RunRanks({1}, [](Group group, TestDevice& test, int /*rank*/) {
    EngineOptions options = TestOptions(3, {10});
    options.set_force_collectives(true);
    TestRank engine(options, std::move(group), test);
    EXPECT_THAT(engine->weights().Gather(P(1)), FailsWith("no parameter 1"));
    EXPECT_THAT(engine->weights().Wait(P(0)), FailsWith("'p0' is not gathered"));
    EXPECT_THAT(engine.Reduce(P(0), Floats(9)), FailsWith("'p0' needs 40 bytes"));
    EXPECT_THAT(engine.Reduce(P(0), Floats(10)), FailsWith("no backward pass"));
    ASSERT_OK(engine->weights().BeginWrite(P(0)));
    EXPECT_THAT(engine.Sgd(), FailsWith("cannot update 'p0'"));
    ASSERT_OK(engine->StopTraining());
    EXPECT_THAT(engine->BeginBackward(true), FailsWith("destroyed"));
  });
  RunRanks({1}, [](Group group, TestDevice& test, int /*rank*/) {
    EXPECT_THAT(Engine::Create(TestOptions(4, {1}), test.Take(), std::move(group)),
                FailsWith("stage"));
  });
}

}  // namespace
}  // namespace shardline
