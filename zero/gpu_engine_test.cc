// What the engine must do on a GPU, shown on simulated ones.

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "comm/testing/test_ranks.h"
#include "core/base/test_matchers.h"
#include "gtest/gtest.h"
#include "zero/engine.h"
#include "zero/layout/test_options.h"
#include "zero/test_rank.h"

namespace shardline {
namespace {

using ::testing::AllOf;
using ::testing::IsEmpty;

constexpr DeviceKind kSimulated = DeviceKind::kSimulated;
constexpr int kLayers = 6;
constexpr int kSize = 384;

EngineOptions Layers(int stage) {
  EngineOptions options = TestOptions(stage, std::vector<int64_t>(kLayers, kSize));
  options.set_reduction(EngineOptions::LIBRARY);
  options.set_prefetch_size(int64_t{2} * kSize);
  return options;
}

// Every gradient is ones. `idle` gets none on this rank.
absl::Status TrainStep(TestRank& engine, int idle = -1) {
  EXPECT_OK(engine->BeginForward());
  absl::Status status;
  for (int layer = 0; layer < kLayers; ++layer) status.Update(engine.Read(P(layer)).status());
  status.Update(engine->BeginBackward(true));
  for (int layer = kLayers - 1; layer >= 0; --layer) {
    status.Update(engine.Read(P(layer)).status());
    if (layer != idle) status.Update(engine.Reduce(P(layer), Floats(kSize, 1)));
  }
  status.Update(engine.Sgd().status());
  return status;
}

TEST(GpuEngine, TheHostWaitsOnceAStepAndAllocatesNothing) {
  for (const int ranks : {1, 2}) {
    for (int stage = 0; stage < 4; ++stage) {
      RunRanks({ranks, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
        TestRank engine(Layers(stage), std::move(group), test);
        for (int step = 0; step < 3; ++step) ASSERT_OK(TrainStep(engine));
        const int waits = test.gpu().host_waits();
        const int allocations = test.gpu().calls("cuMemAlloc");
        ASSERT_OK(TrainStep(engine));
        EXPECT_EQ(test.gpu().host_waits(), waits + 1);
        EXPECT_EQ(test.gpu().calls("cuMemAlloc"), allocations);
        EXPECT_EQ(test.gpu().calls("ncclGroupEnd") > 0, ranks > 1);
        EXPECT_EQ(test.gpu().calls("averages, which rule out NVLS"), 0);
        engine.ExpectWeight(P(0), Floats(kSize, -3));
      });
    }
  }
}

// Counts control calls, and passes them on.
class CountingChannel final : public Channel {
 public:
  CountingChannel(std::unique_ptr<Channel> channel, int& calls)
      : channel_(std::move(channel)), calls_(calls) {}
  int rank() const override { return channel_->rank(); }
  int size() const override { return channel_->size(); }
  int job_rank(int rank) const override { return channel_->job_rank(rank); }
  void Abort() override { channel_->Abort(); }
  absl::Status Run(const Collective& collective) override {
    ++calls_;
    return channel_->Run(collective);
  }

 private:
  const std::unique_ptr<Channel> channel_;
  int& calls_;
};

TEST(GpuEngine, RanksWithDifferentGradientsLaunchInOneOrder) {
  RunRanks({3, kSimulated}, [&](Group group, TestDevice& test, int rank) {
    int exchanges = 0;
    group.control = std::make_unique<CountingChannel>(std::move(group.control), exchanges);
    TestRank engine(Layers(3), std::move(group), test);
    for (int step = 0; step < 5; ++step) {
      exchanges = 0;
      ASSERT_OK(TrainStep(engine, rank == 0 ? kLayers - 1 : -1));
    }
    EXPECT_EQ(exchanges, 1);  // The first steps have settled the order of gathers and rounds.
    engine.ExpectWeight(P(kLayers - 1), Floats(kSize, 1 - 5 * 2 / 3.0F));
    engine.ExpectWeight(P(0), Floats(kSize, -4));
    EXPECT_LE(engine->planning().peaks().waiting_gradient_bytes, 5 * kSize * 4);
  });
}

TEST(GpuEngine, RoundsGoDuringTheBackwardPassAndAUnitIsOneLaunch) {
  RunRanks({2, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
    EngineOptions options = Layers(3);
    for (int layer = 0; layer < kLayers; ++layer)
      options.mutable_params(layer)->set_unit(1 + layer / 2);
    TestRank engine(options, std::move(group), test);
    for (int step = 0; step < 4; ++step) ASSERT_OK(TrainStep(engine));
    EXPECT_LE(engine->planning().peaks().waiting_gradient_bytes, 2 * kSize * 4);
    const int gathers = test.gpu().calls("ncclAllGather");
    const int launches = test.gpu().calls("ncclGroupEnd");
    EXPECT_OK(engine->BeginForward());
    ASSERT_OK(engine.Read(P(0)));
    EXPECT_EQ(test.gpu().calls("ncclAllGather") - gathers, 4);
    EXPECT_EQ(test.gpu().calls("ncclGroupEnd") - launches, 2);
  });
}

// The races that the simulated GPU finds when it ignores one wait of a steady step.
std::vector<std::string> RacesWithout(int wait, int& waits) {
  std::vector<std::string> races;
  RunRanks({1, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
    test.AllowViolations();
    EngineOptions options = Layers(3);
    options.set_force_collectives(true);
    options.set_poison_released(false);
    TestRank engine(options, std::move(group), test);
    for (int step = 0; step < 3; ++step) ASSERT_OK(TrainStep(engine));
    waits = -test.gpu().calls("cuStreamWaitEvent");
    test.gpu().DropWait(wait);
    TrainStep(engine).IgnoreError();
    waits += test.gpu().calls("cuStreamWaitEvent");
    engine.Read(P(0)).IgnoreError();
    races = test.gpu().violations();
  });
  return races;
}

// Every test on a simulated GPU fails on such a race. Some waits are implied by others.
TEST(GpuEngine, RemovingOneWaitIsARace) {
  int waits = 0;
  EXPECT_THAT(RacesWithout(-1, waits), IsEmpty());
  std::multiset<std::string> found;
  for (int wait = 0, all = waits; wait < all; ++wait) {
    const std::vector<std::string> races = RacesWithout(wait, waits);
    if (!races.empty()) found.insert(races.front());
  }
  EXPECT_GT(std::ssize(found), waits / 2);
  EXPECT_THAT(found, testing::IsSupersetOf({
                         "a copy races with a collective",  // A weight is read too early,
                         "a collective races with a copy",  // or replaced while it is read.
                         "a collective races with ShardlineConvertTile",  // So is a bucket.
                         "ShardlineConvertTile races with a collective",
                         "a collective races with ShardlineUpdateTile",  // A stale shard.
                     }));
}

// The host's last chunk then has nothing to copy to the device, while an earlier one has.
TEST(GpuEngine, AWeightLeavesTheDeviceOnlyAfterTheHostHasUpdatedIt) {
  constexpr int kChunkBytes = 1 << 16;
  const std::vector<int64_t> sizes = {kSize, kChunkBytes / 2};
  EngineOptions options = TestOptions(3, sizes);
  Offload(options, Tier::HOST, Tier::HOST);
  options.set_chunk_bytes(kChunkBytes);
  options.set_force_collectives(true);
  RunRanks({1, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(options, std::move(group), test);
    ASSERT_OK(engine->planning().MoveWeight(P(0), /*to_device=*/true));
    ASSERT_OK(engine->BeginBackward(true));
    for (const int i : {1, 0}) ASSERT_OK(engine.Reduce(P(i), Floats(sizes[i], 1)));
    ASSERT_OK(engine.Sgd(3));
    ASSERT_OK(engine->planning().MoveWeight(P(0), /*to_device=*/false));
    engine.ExpectWeight(P(0), Floats(kSize, -2));
  });
}

TEST(GpuEngine, AFailedReductionNeverFeedsAnUpdate) {
  RunRanks({2, kSimulated, /*timeout_s=*/2}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(Layers(0), std::move(group), test);
    ASSERT_OK(engine->weights().Gather(P(0)));
    const Buffer weight = *engine->weights().Wait(P(0));
    ASSERT_OK(engine->weights().Release(P(0)));
    ASSERT_OK(test.compute().Synchronize());
    test.gpu().FailCall("nccl kernel", 1, kLayers - 1);
    EXPECT_THAT(TrainStep(engine), FailsWith("waited 2 s in the reduction of 'p0'"));
    test.compute().Synchronize().IgnoreError();
    EXPECT_THAT(Floats(weight.as<float>(), weight.as<float>() + kSize), testing::Each(1));
  });
}

TEST(GpuEngine, ARankThatEndsServesALateOneUnlessItGivesUp) {
  for (const bool gives_up : {false, true}) {
    RunRanks({2, kSimulated}, [&](Group group, TestDevice& test, int rank) {
      TestRank engine(Layers(3), std::move(group), test);
      for (int step = 0; step < 3; ++step) ASSERT_OK(TrainStep(engine));
      if (rank == 0) absl::SleepFor(absl::Seconds(gives_up ? 3.5 : 2.5));
      EXPECT_OK(engine->BeginForward());
      const absl::StatusOr<Buffer> whole = engine->weights().BeginWrite(P(0));
      if (rank == 1) {
        if (gives_up) engine->Abandon();
      } else if (gives_up) {
        EXPECT_THAT(test.compute().Synchronize(), FailsWith("rank 1 exited"));
      } else {
        ASSERT_OK(whole);
        EXPECT_THAT(test.Download<float>(*whole), testing::Each(-2));
      }
    });
  }
}

TEST(GpuEngine, RunningOutOfMemoryNamesTheAllocationTheUsageAndARemedy) {
  constexpr int64_t kElements = 1 << 18;
  struct Case {
    int stage;
    int ranks;
    const char* remedy;
  };
  for (const Case& given : {Case{0, 2, "raise stage to 1"}, Case{2, 3, "raise stage to 3"},
                            Case{3, 1, "use offload_"}}) {
    RunRanks({given.ranks, kSimulated}, [&](Group group, TestDevice& test, int /*rank*/) {
      TestRank engine(TestOptions(given.stage, {kElements}), std::move(group), test);
      ASSERT_OK(engine->BeginBackward(true));
      const auto cached = test.device().Allocate(4 * kElements, "a test");
      test.gpu().FailCall("cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY);
      const absl::Status status =
          engine->values().ReadState(P(0), Optimizer::State::kFirstMoment, true).status();
      EXPECT_TRUE(absl::IsResourceExhausted(status));
      EXPECT_THAT(status, AllOf(FailsWith(" MiB of first moments."),
                                FailsWith("1.0 MiB of whole weights"), FailsWith(given.remedy)));
    });
  }
}

}  // namespace
}  // namespace shardline
