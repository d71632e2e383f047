// What the engine must do with parked state, on simulated GPUs. Those also find races and leaks.

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "aio/test_files.h"
#include "comm/testing/test_ranks.h"
#include "core/base/status_macros.h"
#include "core/base/test_matchers.h"
#include "gtest/gtest.h"
#include "zero/engine.h"
#include "zero/layout/test_options.h"
#include "zero/test_rank.h"

namespace shardline {
namespace {

using enum Parking::Part;

constexpr DeviceKind kSimulated = DeviceKind::kSimulated;
constexpr int kLayers = 3;
constexpr int kSize = 256;
// The weights after each step, when every gradient is 1 and the momentum is a half.
constexpr float kAfter[] = {1, 0, -1.5, -3.25};
// Only a few counters are left of these.
constexpr MemoryCategory kParked[] = {
    MemoryCategory::kWeightShards, MemoryCategory::kGatheredWeights,
    MemoryCategory::kGradientShards, MemoryCategory::kWholeGradients,
    MemoryCategory::kOptimizerState};

EngineOptions Layers(int stage, Tier state = Tier::DEVICE, Tier weights = Tier::DEVICE) {
  EngineOptions options = TestOptions(stage, std::vector<int64_t>(kLayers, kSize));
  options.set_reduction(EngineOptions::LIBRARY);
  options.set_prefetch_size(kSize);
  options.set_passes(2);
  Offload(options, state, weights);
  return options;
}

absl::Status ParkAll(TestRank& engine, bool pinned = true) {
  SHARDLINE_RETURN_IF_ERROR(engine->values().SettleGradients());
  for (const Parking::Part part : {kBuckets, kGradients, kMoments, kMasters, kWeightShards}) {
    SHARDLINE_RETURN_IF_ERROR(engine->parking().Park(part, pinned));
  }
  return absl::OkStatus();
}

// The device's bytes, but for the staging buffers, which stay.
int64_t OnDevice(TestRank& engine) {
  const MemoryUsage held = engine->planning().CurrentFootprint().memory.device;
  return held.total() - held[MemoryCategory::kStaging];
}

absl::Status Pass(TestRank& engine, bool last, float gradient) {
  SHARDLINE_RETURN_IF_ERROR(engine->BeginForward());
  for (int i = 0; i < kLayers; ++i) SHARDLINE_RETURN_IF_ERROR(engine.Read(P(i)).status());
  SHARDLINE_RETURN_IF_ERROR(engine->BeginBackward(last));
  for (int i = kLayers - 1; i >= 0; --i) {
    SHARDLINE_RETURN_IF_ERROR(engine.Read(P(i)).status());
    SHARDLINE_RETURN_IF_ERROR(engine.Reduce(P(i), Floats(kSize, gradient)));
  }
  return engine->EndBackward();
}

absl::Status Step(TestRank& engine) {
  const ParamGroup group = {{.algorithm = Algorithm::kSgd, .learning_rate = 1, .momentum = 0.5},
                            engine->layout().ids()};
  return engine->Step({&group, 1}).status();
}

absl::Status TrainStep(TestRank& engine) {
  SHARDLINE_RETURN_IF_ERROR(Pass(engine, /*last=*/true, 1));
  return Step(engine);
}

void ExpectSteps(TestRank& engine, int steps) {
  for (int i = 0; i < kLayers; ++i) engine.ExpectWeight(P(i), Floats(kSize, kAfter[steps]));
}

struct Case {
  int stage = 3;
  int ranks = 2;
  Tier state = Tier::DEVICE;
  Tier weights = Tier::DEVICE;
  bool symmetric = false;
};

TEST(ParkingTest, StateLeavesAtAnyPointAndComesBackByItself) {
  for (const Case& run :
       {Case{0}, Case{1}, Case{2}, Case{3}, Case{3, 1, Tier::HOST}, Case{.symmetric = true},
        Case{3, 2, Tier::DISK}, Case{3, 2, Tier::HOST, Tier::DISK}}) {
    RunRanks({.size = run.ranks, .kind = kSimulated, .symmetric_memory = run.symmetric},
             [&](Group group, TestDevice& test, int rank) {
               TestRank engine(Layers(run.stage, run.state, run.weights), std::move(group), test);
               ASSERT_OK(TrainStep(engine));
               const int64_t before = OnDevice(engine);
               for (const bool last : {false, true}) {
                 ASSERT_OK(ParkAll(engine, /*pinned=*/rank == 0));
                 const MemoryUsage held = engine->planning().CurrentFootprint().memory.device;
                 for (const MemoryCategory category : kParked) {
                   EXPECT_LT(held[category], 2 * kSize) << MemoryUsage::Name(category);
                 }
                 ASSERT_OK(Pass(engine, last, 0.5));
               }
               ASSERT_OK(ParkAll(engine));
               ASSERT_OK(Step(engine));
               EXPECT_EQ(OnDevice(engine), before);
               ExpectSteps(engine, 2);
             });
  }
}

TEST(ParkingTest, WholeWeightsAreRefusedWhileTheyAreAway) {
  RunRanks({2, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(Layers(2), std::move(group), test);
    ASSERT_OK(engine->parking().FreeWholeWeights());
    ASSERT_OK(ParkAll(engine));
    EXPECT_LT(OnDevice(engine), 2 * kSize);
    EXPECT_TRUE(absl::IsFailedPrecondition(engine.Read(P(0)).status()));
    EXPECT_TRUE(absl::IsFailedPrecondition(Step(engine)));
    ASSERT_OK(engine->parking().AllocateWholeWeights());
    for (int i = 0; i < kLayers; ++i) {
      ASSERT_OK(engine->weights().SetInitialValue(P(i), test.Upload(Floats(kSize, 1))));
    }
    ASSERT_OK(TrainStep(engine));
    ExpectSteps(engine, 1);
  });
}

TEST(ParkingTest, ASaveAndALoadLeaveTheDeviceFree) {
  for (const int ranks : {1, 2}) {
    const TestDirectory directory;
    RunRanks({ranks, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
      // A lone rank shards its weights only if it offloads, and then reads them in place.
      TestRank engine(Layers(3, ranks == 1 ? Tier::HOST : Tier::DEVICE), std::move(group), test);
      SaveRequest save = {.target = {directory.path(), "one"}, .in_background = true};
      RestoreRequest load;
      for (const ParamId id : engine->layout().ids()) {
        save.params.push_back({id, engine->layout()[id].name, {kSize}});
        load.params.push_back({id, engine->layout()[id].name});
      }
      ASSERT_OK(TrainStep(engine));
      ASSERT_OK(ParkAll(engine));
      const int64_t parked = OnDevice(engine);
      ASSERT_OK(engine->checkpoints().Save(save));
      EXPECT_EQ(OnDevice(engine), parked);
      ASSERT_OK(TrainStep(engine));
      ASSERT_OK(ParkAll(engine));
      const auto reader = engine->checkpoints().Find({directory.path()}, {});
      ASSERT_OK(reader);
      ASSERT_OK(engine->checkpoints().Restore(**reader, load));
      EXPECT_EQ(OnDevice(engine), parked);
      ASSERT_OK(TrainStep(engine));
      ExpectSteps(engine, 2);
    });
  }
}

// Takes all blocks of this size but one from the allocator's cache, and lets it get no further one.
std::vector<Buffer> LeaveRoomForOne(TestDevice& test, int64_t bytes) {
  std::vector<Buffer> taken;
  for (const int calls = test.gpu().calls("cuMemAlloc"); test.gpu().calls("cuMemAlloc") == calls;) {
    taken.push_back(*test.device().Allocate(bytes, "another user of the GPU"));
  }
  taken.pop_back();
  test.gpu().FailCall("cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY);
  return taken;
}

TEST(ParkingTest, AReturnThatRunsOutOfMemoryLosesNothingAndCanBeUndone) {
  for (const Tier weights : {Tier::DEVICE, Tier::HOST}) {
    RunRanks({1, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
      EngineOptions options = Layers(3, Tier::DEVICE, weights);
      options.set_force_collectives(true);  // So that it shards its weights.
      TestRank engine(options, std::move(group), test);
      ASSERT_OK(TrainStep(engine));
      for (int i = 0; i < kLayers; ++i) ASSERT_OK(engine->planning().MoveWeight(P(i), true));
      ASSERT_OK(Pass(engine, /*last=*/true, 1));
      ASSERT_OK(ParkAll(engine));
      const int64_t parked = OnDevice(engine);
      // Shards that have moved come back one by one, and the others together.
      const int64_t bytes = kSize * kFloatBytes * (weights == Tier::HOST ? 1 : kLayers);
      const std::vector<Buffer> taken = LeaveRoomForOne(test, bytes);
      EXPECT_TRUE(absl::IsResourceExhausted(engine->parking().Unpark()));
      ASSERT_OK(ParkAll(engine));
      EXPECT_EQ(OnDevice(engine), parked);
      ASSERT_OK(Step(engine));
      ExpectSteps(engine, 2);
    });
  }
}

// A caller's own optimizer runs after the preview, and leaves its results in the gradients' place.
// A step that failed for lack of memory after that could not be tried again.
TEST(ParkingTest, ThePreviewOfAStepBringsAllBack) {
  RunRanks({2, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(Layers(3), std::move(group), test);
    ASSERT_OK(TrainStep(engine));
    ASSERT_OK(Pass(engine, /*last=*/true, 1));
    const int64_t before = OnDevice(engine);
    ASSERT_OK(ParkAll(engine));
    ASSERT_OK(engine->values().PreviewStep());
    EXPECT_EQ(OnDevice(engine), before);
  });
}

TEST(CoalescingTest, PassesAddUpOnEachRankAndAreReducedOnce) {
  for (int stage = 0; stage < 4; ++stage) {
    RunRanks({2, kSimulated}, [&](Group group, TestDevice& test, int rank) {
      TestRank engine(Layers(stage), std::move(group), test);
      const auto rounds = [&] {
        return test.gpu().calls("ncclReduceScatter") + test.gpu().calls("ncclAllReduce");
      };
      ASSERT_OK(TrainStep(engine));
      const int before = rounds();
      const int64_t held = OnDevice(engine);
      ASSERT_OK(engine->values().SetCoalescing(true));
      for (const bool last : {false, true}) ASSERT_OK(Pass(engine, last, rank == 0 ? 0.25 : 0.75));
      ASSERT_OK(engine->values().SetCoalescing(false));
      EXPECT_EQ(rounds(), before);
      ASSERT_OK(Step(engine));
      EXPECT_EQ(rounds(), 2 * before);
      EXPECT_GT(before, 0);
      EXPECT_EQ(OnDevice(engine), held);
      ASSERT_OK(TrainStep(engine));
      ExpectSteps(engine, 3);
    });
  }
}

}  // namespace
}  // namespace shardline
