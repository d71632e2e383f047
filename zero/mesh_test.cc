// Engines whose data ranks form shard groups, and have different experts.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "comm/testing/test_ranks.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "zero/layout/test_options.h"
#include "zero/test_rank.h"

namespace shardline {
namespace {

struct TestMesh {
  std::string name;
  int ranks = 4;
  int shard_size = 0;
  int secondary_size = 0;
  int summed_ranks = 1;
  std::vector<int> pieces;  // Of every third parameter, if there are experts.

  int PieceOf(int index, int rank) const {
    return pieces.empty() || index % 3 != 1 ? 0 : pieces[rank];
  }
  int FirstWith(int index, int piece) const {
    int rank = 0;
    while (PieceOf(index, rank) != piece) ++rank;
    return rank;
  }

  EngineOptions Options(int stage, const std::vector<int64_t>& sizes) const {
    EngineOptions options = TestOptions(stage, sizes);
    MeshOptions& mesh = *options.mutable_mesh();
    mesh.set_shard_size(shard_size);
    mesh.set_secondary_size(secondary_size);
    mesh.set_summed_ranks(summed_ranks);
    if (pieces.empty()) return options;
    mesh.add_domains()->mutable_pieces()->Assign(pieces.begin(), pieces.end());
    for (int index = 1; index < options.params_size(); index += 3) {
      options.mutable_params(index)->set_domain(1);
    }
    return options;
  }
};

// The parameters that get a gradient in one pass of one rank, in their order, with its values.
std::vector<std::pair<int, Floats>> Arrivals(const std::vector<int64_t>& sizes, int seed) {
  std::mt19937 random(seed);
  std::vector<std::pair<int, Floats>> arrivals;
  for (int index = static_cast<int>(sizes.size()); index-- > 0;) {
    if (random() % 5 == 0) continue;
    Floats& values = arrivals.emplace_back(index, Floats(sizes[index])).second;
    for (float& value : values) value = static_cast<float>(random() % 17) / 16 - 0.5F;
  }
  if (seed % 3 == 0) std::ranges::shuffle(arrivals, random);
  return arrivals;
}

// All pieces of all parameters, as one process would train them.
class OneProcess {
 public:
  OneProcess(const TestMesh& mesh, const std::vector<int64_t>& sizes) : mesh_(mesh), sizes_(sizes) {
    for (int index = 0; index < std::ssize(sizes); ++index) {
      for (int rank = 0; rank < mesh.ranks; ++rank) {
        const int piece = mesh.PieceOf(index, rank);
        const auto first = static_cast<float>(1 + mesh.FirstWith(index, piece));
        weights_[{index, piece}] = Floats(sizes[index], first);
        gradients_[{index, piece}] = Floats(sizes[index]);
      }
    }
  }

  void Pass(int seed) {
    const auto share = static_cast<float>(mesh_.summed_ranks) / static_cast<float>(mesh_.ranks);
    for (int rank = 0; rank < mesh_.ranks; ++rank) {
      for (const auto& [index, values] : Arrivals(sizes_, seed + rank)) {
        Floats& sum = gradients_[{index, mesh_.PieceOf(index, rank)}];
        for (size_t i = 0; i < sum.size(); ++i) sum[i] += values[i] * share;
      }
    }
  }

  double Norm() const {
    double squares = 0;
    for (const auto& [key, gradient] : gradients_) {
      for (const double value : gradient) squares += value * value;
    }
    return std::sqrt(squares);
  }

  void Step(double max_norm) {
    const auto factor = static_cast<float>(std::min(1.0, max_norm / (Norm() + 1e-6)));
    for (auto& [key, gradient] : gradients_) {
      for (size_t i = 0; i < gradient.size(); ++i) {
        weights_[key][i] -= factor * std::exchange(gradient[i], 0);
      }
    }
  }

  Floats& weight(int index, int piece) { return weights_[{index, piece}]; }
  void Halve(int index) {
    for (auto& [key, weight] : weights_) {
      for (float& value : weight) value /= key.first == index ? 2 : 1;
    }
  }

 private:
  const TestMesh& mesh_;
  const std::vector<int64_t>& sizes_;
  std::map<std::pair<int, int>, Floats> weights_;
  std::map<std::pair<int, int>, Floats> gradients_;
};

class MeshTest : public testing::TestWithParam<std::tuple<DeviceKind, TestMesh>> {};

// The windows differ in length, and in whether the caller knows their last pass. One has its norm
// read half-way, which makes the replicas average twice.
void Train(const TestMesh& mesh, const std::vector<int64_t>& sizes, TestRank& engine, int rank) {
  OneProcess expected(mesh, sizes);
  const auto read_all = [&] {
    for (int index = 0; index < std::ssize(sizes); ++index) {
      engine.ExpectWeight(P(index), expected.weight(index, mesh.PieceOf(index, rank)));
    }
  };
  for (int step = 0; step < 5; ++step) {
    const int passes = step == 3 ? 1 : 2;
    for (int pass = 0; pass < passes; ++pass) {
      if (pass == passes - 1) {
        engine.Halve(P(step));
        expected.Halve(step);
      }
      ASSERT_OK(engine->BeginForward());
      read_all();
      ASSERT_OK(engine->BeginBackward(step >= 1 || pass == passes - 1));
      const int seed = 100 * step + 10 * pass;
      for (const auto& [index, values] : Arrivals(sizes, seed + rank)) {
        ASSERT_OK(engine.Reduce(P(index), values));
      }
      ASSERT_OK(engine->EndBackward());
      expected.Pass(seed);
      if (step != 2) continue;
      const absl::StatusOr<StepState> preview = engine->values().PreviewStep();
      ASSERT_OK(preview);
      EXPECT_NEAR(preview->gradient_norm, expected.Norm(), 1e-4);
    }
    const absl::StatusOr<StepState> state = engine.Sgd();
    ASSERT_OK(state);
    EXPECT_NEAR(state->gradient_norm, expected.Norm(), 1e-4);
    expected.Step(10);
  }
  read_all();
}

TEST_P(MeshTest, TrainsAsOneProcess) {
  const auto& [kind, mesh] = GetParam();
  const std::vector<int64_t> sizes = {35, 1001, 7, 450, 193, 64, 777};
  const bool on_gpu = kind == DeviceKind::kSimulated;
  for (const auto& [stage, shares, tier] :
       {std::tuple(0, false, Tier::DEVICE), std::tuple(1, true, Tier::DEVICE),
        std::tuple(2, false, Tier::DISK), std::tuple(3, true, Tier::DEVICE),
        std::tuple(3, false, Tier::DEVICE), std::tuple(3, false, Tier::HOST)}) {
    if (mesh.secondary_size > 0 && (stage < 3 || shares)) continue;
    SCOPED_TRACE(absl::StrCat("stage ", stage, ", shares ", shares, ", tier ", tier));
    EngineOptions options = mesh.Options(stage, sizes);
    options.set_share_memory(shares && !on_gpu);
    options.set_reduction(on_gpu ? EngineOptions::LIBRARY : EngineOptions::ORDERED);
    options.set_persistence_threshold(64);
    options.set_persistence_total(1000);
    options.set_max_norm(10);
    options.set_passes(2);
    Offload(options, tier, stage == 3 ? tier : Tier::DEVICE);
    RunRanks({.size = mesh.ranks, .kind = kind, .symmetric_memory = shares},
             [&](Group group, TestDevice& test, int rank) {
               TestRank engine(options, std::move(group), test);
               Train(mesh, sizes, engine, rank);
             });
  }
}

INSTANTIATE_TEST_SUITE_P(
    Meshes, MeshTest,
    testing::Combine(
        testing::Values(DeviceKind::kQueuedCpu, DeviceKind::kSimulated),
        testing::Values(
            TestMesh{.name = "Hybrid", .shard_size = 2},
            TestMesh{.name = "ThreeReplicas", .ranks = 6, .shard_size = 2, .summed_ranks = 3},
            TestMesh{.name = "OnlyReplicas", .ranks = 2, .shard_size = 1},
            TestMesh{.name = "Secondary", .secondary_size = 2, .pieces = {0, 1, 0, 1}},
            TestMesh{.name = "SharedExperts", .pieces = {0, 0, 1, 1}},
            TestMesh{.name = "HybridExperts", .shard_size = 2, .pieces = {0, 1, 0, 1}},
            TestMesh{.name = "OwnExperts", .shard_size = 2, .pieces = {0, 1, 2, 3}})),
    [](const auto& info) {
      return NameOf(std::get<0>(info.param)) + std::get<1>(info.param).name;
    });

// Runs windows of four passes on simulated GPUs. Returns how many of `calls` the last one made on
// rank 0 before its end, and how many with its step.
std::pair<int, int> CountInWindow(const EngineOptions& options, const std::string& calls,
                                  bool knows_last) {
  std::pair<int, int> counts;
  RunRanks({4, DeviceKind::kSimulated}, [&](Group group, TestDevice& test, int rank) {
    TestRank engine(options, std::move(group), test);
    for (int step = 0; step < 3; ++step) {
      const int before = test.gpu().calls(calls);
      for (int pass = 0; pass < 4; ++pass) {
        ASSERT_OK(engine->BeginForward());
        for (const ParamId id : engine->layout().ids()) ASSERT_OK(engine.Read(id));
        ASSERT_OK(engine->BeginBackward(!knows_last || pass == 3));
        for (const ParamId id : {P(2), P(1), P(0)}) ASSERT_OK(engine.Reduce(id, Floats(1024, 1)));
        ASSERT_OK(engine->EndBackward());
      }
      const int in_passes = test.gpu().calls(calls) - before;
      ASSERT_OK(engine.Sgd());
      if (rank == 0) counts = {in_passes, test.gpu().calls(calls) - before};
    }
  });
  return counts;
}

TEST(Replicas, ExchangeEachShardOnceAndWithinTheLastPass) {
  EngineOptions options = TestMesh{.shard_size = 2}.Options(3, {1024, 1024, 1024});
  options.set_reduction(EngineOptions::LIBRARY);
  options.set_reduce_bucket_size(1024);
  for (const bool knows_last : {true, false}) {
    EXPECT_EQ(CountInWindow(options, "ncclAllReduce", knows_last), std::pair(3, 3));
  }
}

TEST(Replicas, ExchangeInTheCommunicationTypeIfThereIsOne) {
  EngineOptions options = TestMesh{.shard_size = 2}.Options(2, {1001, 35, 7});
  options.set_communication_type(ParamSpec::BFLOAT16);
  RunRanks({6}, [&](Group group, TestDevice& test, int rank) {
    TestRank engine(options, std::move(group), test);
    ASSERT_OK(engine->BeginBackward(true));
    for (const ParamId id : engine->layout().ids()) {
      const float value = rank == 0 ? 6.001F : static_cast<float>(6 * rank);
      ASSERT_OK(engine.Reduce(id, Floats(engine->layout()[id].numel, value)));
    }
    ASSERT_OK(engine.Sgd(0.001));
    // The weights themselves are not rounded.
    for (const ParamId id : engine->layout().ids()) {
      engine.ExpectWeight(id, Floats(engine->layout()[id].numel, 1 - 0.016F));
    }
  });
}

// Two parts of two data ranks. The first parameter is the same in both, and the second is not.
TEST(Parts, HaveOneNormAndOneSkip) {
  for (const DeviceKind kind : {DeviceKind::kQueuedCpu, DeviceKind::kSimulated}) {
    RunRanks({.size = 4, .kind = kind, .data_ranks = 2},
             [](Group group, TestDevice& test, int rank) {
               const bool second = rank >= 2;
               const int64_t size = second ? 100 : 80;
               EngineOptions options = TestOptions(2, {76, size});
               options.mutable_params(0)->set_duplicate(second);
               TestRank engine(options, std::move(group), test);
               const auto step = [&](float in_copy) {
                 EXPECT_OK(engine->BeginBackward(true));
                 EXPECT_OK(engine.Reduce(P(0), Floats(76, rank == 3 ? in_copy : 1)));
                 EXPECT_OK(engine.Reduce(P(1), Floats(size, second ? 2 : 1)));
                 return engine.Sgd().value_or(StepState());
               };
               EXPECT_FLOAT_EQ(step(1).gradient_norm, std::sqrt(76.F + 80 + 400));
               EXPECT_NE(step(INFINITY).skipped, 0);
               engine.ExpectWeight(P(0), Floats(76, 0));
               // A factor that only one part has put off applies to that part's share of the norm
               // alone.
               ASSERT_OK(engine->values().SetGradientFactor(second ? 0.5 : 1));
               EXPECT_FLOAT_EQ(step(1).gradient_norm, 16);
               engine.ExpectWeight(P(1), Floats(size, second ? -2 : -1));
             });
  }
}

TEST(Mesh, ThatDoesNotFitIsRefused) {
  const auto error = [](const TestMesh& mesh, bool reproducible = false) {
    EngineOptions options = mesh.Options(3, {64, 64});
    options.set_reproducible(reproducible);
    return std::string(CheckMesh(options, mesh.ranks).message());
  };
  using testing::HasSubstr;
  EXPECT_THAT(error({.shard_size = 3}), HasSubstr("shard_size is 3, which does not divide the 4"));
  EXPECT_THAT(error({.shard_size = 2, .secondary_size = 2}), HasSubstr("no shard_size"));
  EXPECT_THAT(error({.shard_size = 2}, true), HasSubstr("reproducible"));
  EXPECT_THAT(error({.pieces = {0, 1}}), HasSubstr("a piece for each rank"));
  EXPECT_THAT(error({.ranks = 6, .shard_size = 3, .pieces = {0, 1, 0, 1, 0, 1}}),
              HasSubstr("equally many"));
  EXPECT_EQ(error({.ranks = 6, .shard_size = 2, .pieces = {0, 1, 0, 1, 0, 1}}), "");
}

}  // namespace
}  // namespace shardline
