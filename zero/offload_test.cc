// What the engine must do with state outside the device. engine_test.cc checks the averages.

#include <atomic>
#include <cerrno>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "aio/faulty_system_calls.h"
#include "aio/test_files.h"
#include "comm/testing/test_ranks.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"
#include "core/base/test_matchers.h"
#include "core/base/test_setups.h"
#include "gtest/gtest.h"
#include "zero/engine.h"
#include "zero/layout/test_options.h"
#include "zero/restoring.h"
#include "zero/save_job.h"
#include "zero/test_rank.h"
#include "zero/tiers/swap_file.h"

namespace shardline {
namespace {

using ::testing::AllOf;
using Call = FaultySystemCalls::Call;
using State = Optimizer::State;

constexpr DeviceKind kCpu = DeviceKind::kQueuedCpu;
constexpr double kRate = 0.1;

EngineOptions Offloaded(int stage, const std::vector<int64_t>& sizes, Tier state, Tier weights) {
  EngineOptions options = TestOptions(stage, sizes);
  Offload(options, state, weights);
  options.set_reduce_bucket_size(12000);
  options.set_prefetch_size(20000);
  options.set_moments(2);
  return options;
}

OffloadResources With(std::shared_ptr<SystemCalls> calls, IoOptions::Backend backend) {
  IoOptions options;
  options.set_backend(backend);
  return {.io = *Io::Create(options, std::move(calls))};
}

// It differs from element to element, so that a piece in the wrong place shows.
Floats Gradient(int64_t size, int step) {
  Floats values(size);
  for (int64_t i = 0; i < size; ++i) values[i] = static_cast<float>((i * 7 + step) % 1009) - 500.5F;
  return values;
}

// Two passes and an update with Adam.
absl::Status TrainStep(TestRank& engine, int step) {
  const Layout& layout = engine->layout();
  for (const bool last : {false, true}) {
    EXPECT_OK(engine->BeginForward());
    for (const ParamId id : layout.ids()) SHARDLINE_RETURN_IF_ERROR(engine.Read(id).status());
    SHARDLINE_RETURN_IF_ERROR(engine->BeginBackward(last));
    for (int i = static_cast<int>(layout.size()) - 1; i >= 0; --i) {
      SHARDLINE_RETURN_IF_ERROR(engine.Reduce(P(i), Gradient(layout[P(i)].numel, step)));
    }
    SHARDLINE_RETURN_IF_ERROR(engine->EndBackward());
  }
  const ParamGroup group{{Algorithm::kAdam, kRate}, layout.ids()};
  return engine->Step({&group, 1}).status();
}

// A weight after `steps` of those.
Floats Expected(int64_t size, int steps) {
  Floats weight(size, 1);
  std::vector<double> first(size);
  std::vector<double> second(size);
  for (int step = 0; step < steps; ++step) {
    const Floats gradient = Gradient(size, step);
    const double unbias1 = 1 - std::pow(0.9, step + 1);
    const double unbias2 = 1 - std::pow(0.999, step + 1);
    for (int64_t i = 0; i < size; ++i) {
      first[i] = 0.9 * first[i] + 0.1 * 2 * gradient[i];
      second[i] = 0.999 * second[i] + 0.001 * 4 * gradient[i] * gradient[i];
      weight[i] -= static_cast<float>(kRate * first[i] / unbias1 / std::sqrt(second[i] / unbias2));
    }
  }
  return weight;
}

class OffloadTest : public testing::TestWithParam<std::tuple<DeviceKind, int, Tier, Tier>> {};

TEST_P(OffloadTest, ShardsLargerThanEveryBufferStreamInPieces) {
  const auto [kind, ranks, state, weights] = GetParam();
  const std::vector<int64_t> sizes = {70001, 33, 5000, 9000};
  EngineOptions options = Offloaded(3, sizes, state, weights);
  options.set_share_memory(kind == kCpu);
  options.set_persistence_threshold(5000);
  options.set_persistence_total(5040);
  RunRanks({ranks, kind}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(options, std::move(group), test);
    for (int step = 0; step < 2; ++step) ASSERT_OK(TrainStep(engine, step));
    for (int i = 0; i < std::ssize(sizes); ++i) engine.ExpectWeight(P(i), Expected(sizes[i], 2));
    EXPECT_EQ(engine->values().ReadSteps(P(0)).value_or(-1), 2);

    const Floats values = Gradient(sizes[0], 5);
    ASSERT_OK(engine->values().WriteState(P(0), State::kSecondMoment, test.Upload(values),
                                          /*whole=*/true));
    const absl::StatusOr<Buffer> read =
        engine->values().ReadState(P(0), State::kSecondMoment, /*whole=*/true);
    ASSERT_OK(read);
    EXPECT_TRUE(test.Download<float>(*read) == values);
  });
}

TEST_P(OffloadTest, ASaveInTheBackgroundHoldsTheStateOfItsStart) {
  const auto [kind, ranks, state, weights] = GetParam();
  const std::vector<int64_t> sizes = {70001, 33};
  EngineOptions options = Offloaded(3, sizes, state, weights);
  options.set_share_memory(kind == kCpu);
  options.set_persistence_threshold(100);
  options.set_persistence_total(100);
  const TestDirectory directory;
  RunRanks({ranks, kind}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(options, std::move(group), test);
    ASSERT_OK(TrainStep(engine, 0));
    ASSERT_OK(
        engine->checkpoints().Save({.target = {directory.path(), "one"},
                                    .params = {{P(0), "a", {sizes[0]}}, {P(1), "b", {sizes[1]}}},
                                    .in_background = true}));
    engine.Halve(P(1));
    ASSERT_OK(TrainStep(engine, 7));
    const auto reader = engine->checkpoints().Find({directory.path()}, {});
    ASSERT_OK(reader);
    ASSERT_OK(engine->checkpoints().Restore(**reader, {{{P(0), "a"}, {P(1), "b"}}}));
    ASSERT_OK(TrainStep(engine, 1));
    for (int i = 0; i < std::ssize(sizes); ++i) engine.ExpectWeight(P(i), Expected(sizes[i], 2));
  });
}

TEST(TracerTest, LeavesOutSamplesThatCostMoreThanTheWorkBetweenThem) {
  EngineOptions options = TestOptions(3, {64});
  options.mutable_planner()->mutable_limit()->set_device(int64_t{64} << 20);
  RunRanks({1, kCpu}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(options, std::move(group), test);
    Tracer& tracer = engine->planning().tracer();
    int readings = 0;
    tracer.SetGauge([&](bool /*restart*/) {
      absl::SleepFor(absl::Milliseconds(5));
      return ++readings;
    });
    tracer.SetProfiling(true);
    for (int i = 0; i < 2000; ++i) tracer.Sample();
    EXPECT_LT(readings, 200);
    const int before = readings;
    const auto reads_again = [&] {
      tracer.Sample();
      return readings > before;
    };
    EXPECT_TRUE(Poll(reads_again, absl::Seconds(60)));
  });
}

TEST_P(OffloadTest, PlansComeAndGoAndChangeNoValue) {
  const auto [kind, ranks, state, weights] = GetParam();
  const std::vector<int64_t> sizes = {30001, 33, 5000, 9000};
  constexpr int64_t kLimit = 64 << 20;
  EngineOptions options = Offloaded(3, sizes, state, weights);
  options.set_passes(2);
  PlannerOptions& planner = *options.mutable_planner();
  planner.mutable_limit()->set_device(kLimit);
  for (const auto set :
       {&PlannerOptions::set_prefetches, &PlannerOptions::set_keeps, &PlannerOptions::set_defers,
        &PlannerOptions::set_moves_state, &PlannerOptions::set_moves_weights}) {
    (planner.*set)(true);
  }
  RunRanks({ranks, kind}, [&](Group group, TestDevice& test, int rank) {
    TestRank engine(options, std::move(group), test);
    // From the fourth step on, the last rank's activations fill the device.
    int step = 0;
    int64_t allocated = 0;
    engine->planning().tracer().SetGauge(
        [&](bool /*restart*/) { return allocated += step == 3 && rank == ranks - 1 ? kLimit : 0; });
    const auto at_home = [&] {
      const Plan plan = engine->planning().plan();
      return plan.kept().empty() && plan.deferred().empty() &&
             (plan.state_tiers(0) == Tier::DEVICE) ==
                 (engine->layout().state_tier() == Tier::DEVICE);
    };
    for (; step < 3; ++step) ASSERT_OK(TrainStep(engine, step));
    EXPECT_THAT(engine->planning().plan().state_tiers(), testing::Each(Tier::DEVICE));
    EXPECT_EQ(engine->planning().plan().kept().empty(),
              ranks == 1 && engine->layout().weight_tier() == Tier::DEVICE);
    for (; step < 5; ++step) ASSERT_OK(TrainStep(engine, step));
    EXPECT_TRUE(at_home());
    EXPECT_FALSE(engine->planning().replanner()->forecast().value_or(Forecast()).fits());
    ASSERT_OK(engine->planning().Replan());
    for (; step < 7; ++step) ASSERT_OK(TrainStep(engine, step));
    EXPECT_THAT(engine->planning().plan().state_tiers(), testing::Each(Tier::DEVICE));
    for (int i = 0; i < std::ssize(sizes); ++i) engine.ExpectWeight(P(i), Expected(sizes[i], 7));
  });
}

TEST_P(OffloadTest, ActivationsComeBackInAnyOrderAndTheirRoomsAreReused) {
  const auto [kind, ranks, tier, weights] = GetParam();
  EngineOptions options = Offloaded(3, {100}, Tier::DEVICE, weights);
  OffloadOptions& offload = *options.mutable_planner()->mutable_offload_activations();
  offload.set_tier(tier);
  offload.set_directory(SwapDirectory());
  RunRanks({ranks, kind}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(options, std::move(group), test);
    Activations& store = *engine->activations();
    store.SetQuota(300000);
    for (int pass = 0; pass < 2; ++pass) {
      std::vector<std::pair<Floats, Activations::Ticket>> saved;
      for (const int64_t size : {70001, 7, 9000, 5}) {
        const Floats values = Gradient(size - pass, pass);
        const auto ticket = store.Offload(test.Upload(values));
        ASSERT_OK(ticket);
        EXPECT_EQ(ticket->has_value(), tier != Tier::DEVICE && size != 5);
        if (*ticket) saved.emplace_back(values, **ticket);
      }
      store.TakeOfferedBytes();
      for (const auto& [values, ticket] : std::views::reverse(saved)) {
        const Buffer back = test.Upload(Floats(values.size()));
        ASSERT_OK(store.Reload(ticket, back));
        ASSERT_OK(store.Wait(ticket));
        store.Free(ticket);
        EXPECT_TRUE(test.Download<float>(back) == values);
        EXPECT_THAT(store.Wait(ticket), FailsWith("freed"));
      }
    }
    const PerMemory<MemoryUsage> held = engine->planning().ledger().held();
    EXPECT_LT(held.host[MemoryCategory::kActivations] + held.device[MemoryCategory::kActivations],
              400000);
  });
}

INSTANTIATE_TEST_SUITE_P(
    All, OffloadTest,
    testing::ValuesIn(Setups(std::vector{kCpu, DeviceKind::kSimulated, DeviceKind::kGpu},
                             std::vector{1, 2}, std::vector{Tier::DEVICE, Tier::HOST, Tier::DISK},
                             std::vector{Tier::DEVICE, Tier::HOST, Tier::DISK})),
    [](const auto& info) {
      const auto& param = info.param;
      return absl::StrCat(NameOf(std::get<0>(param)), "Ranks", std::get<1>(param), "State",
                          Tier_Name(std::get<2>(param)), "Weights", Tier_Name(std::get<3>(param)));
    });

TEST(Offload, TheFirstWeightIsReadWhileTheLastIsStillBeingUpdated) {
  const std::vector<int64_t> sizes(4, 20000);
  for (const bool shares : {false, true}) {
    EngineOptions options = Offloaded(3, sizes, Tier::DISK, Tier::DEVICE);
    options.set_share_memory(shares);
    options.set_prefetch_size(0);
    RunRanks({2}, [&](Group group, TestDevice& test, int /*rank*/) {
      const auto calls = std::make_shared<FaultySystemCalls>();
      TestRank engine(options, std::move(group), test, With(calls, IoOptions::THREADS));
      ASSERT_OK(TrainStep(engine, 0));
      ASSERT_OK(engine->values().ReadSteps(P(0)));
      const int64_t before = calls->count(Call::kWrite);
      ASSERT_OK(TrainStep(engine, 1));
      ASSERT_OK(engine->values().ReadSteps(P(0)));
      calls->Stall(Call::kWrite, calls->count(Call::kWrite) - before);  // The next step's last.

      ASSERT_OK(TrainStep(engine, 2));
      ASSERT_TRUE(Poll([&] { return calls->faults() == 1; }, absl::Seconds(30)));
      engine.ExpectWeight(P(0), Expected(sizes[0], 3));
      const EventPtr first = test.compute().Record();
      EXPECT_TRUE(Poll([&] { return first->Reached(); }, absl::Seconds(30)));
      engine.ExpectWeight(P(3), Expected(sizes[3], 3));
      const EventPtr last = test.compute().Record();
      EXPECT_FALSE(Poll([&] { return last->Reached(); }, absl::Milliseconds(50)));
      calls->Heal();
    });
  }
}

// Trains on two ranks, of which the second has `calls`. Whatever a rank reads must be right, and
// either both finish or both fail. Returns their errors.
std::vector<absl::Status> TrainWithFaults(const std::shared_ptr<FaultySystemCalls>& calls,
                                          IoOptions::Backend backend) {
  constexpr int64_t kSize = 4000;  // No read has padding in its middle.
  const EngineOptions options = Offloaded(3, {kSize}, Tier::DISK, Tier::DISK);
  std::vector<absl::Status> results(2);
  RunRanks({2, DeviceKind::kCpu}, [&](Group group, TestDevice& test, int rank) {
    IoOptions io_options;
    io_options.set_backend(backend);
    auto io = rank == 1 ? Io::Create(io_options, calls) : Io::Create(io_options);
    if (!io.ok()) {
      results[rank] =
          group.fail(absl::InternalError(absl::StrCat("no I/O: ", io.status().message())));
      return;
    }
    TestRank engine(options, std::move(group), test, {.io = *std::move(io)}, &results[rank]);
    for (int step = 0; step < 2 && results[rank].ok(); ++step) {
      results[rank] = TrainStep(engine, step);
      const absl::StatusOr<Buffer> weight = results[rank].ok() ? engine.Read(P(0)) : results[rank];
      if (results[rank] = weight.status(); !weight.ok()) break;
      EXPECT_THAT(Floats(weight->as<float>(), weight->as<float>() + kSize),
                  testing::Pointwise(testing::FloatNear(1e-5), Expected(kSize, step + 1)));
    }
  });
  EXPECT_EQ(results[0], results[1]);
  return results;
}

class DiskFaultTest : public testing::TestWithParam<IoOptions::Backend> {
 protected:
  void SetUp() override {
    IoOptions options;
    options.set_backend(GetParam());
    if (const auto io = Io::Create(options); !io.ok()) GTEST_SKIP() << io.status().message();
  }
};

TEST_P(DiskFaultTest, AFaultInAnySystemCallIsSurvivedOrStopsAllRanksWithThePath) {
  int fatal = 0;
  for (int n = 1;; ++n) {
    SCOPED_TRACE(n);
    const auto calls = std::make_shared<FaultySystemCalls>();
    calls->Fail(Call::kAny, n, EIO);
    const absl::Status result = TrainWithFaults(calls, GetParam())[0];
    if (calls->faults() == 0) {
      EXPECT_OK(result);
      break;
    }
    if (result.ok() || result.message().starts_with("no I/O")) continue;
    ++fatal;
    EXPECT_THAT(result, AllOf(FailsWith("rank 1 cannot"), FailsWith(SwapDirectory()),
                              FailsWith("Input/output error")));
  }
  EXPECT_GT(fatal, 20);
}

TEST_P(DiskFaultTest, AFlippedBitInAnyReadStopsAllRanks) {
  int n = 1;
  for (;; ++n) {
    const auto calls = std::make_shared<FaultySystemCalls>();
    calls->FlipBit(n);
    const absl::Status result = TrainWithFaults(calls, GetParam())[0];
    if (calls->faults() == 0) break;
    EXPECT_THAT(result,
                AllOf(FailsWith(" of 'p0'"), FailsWith(SwapDirectory()), FailsWith("is damaged")))
        << n;
  }
  EXPECT_GT(n, 10);
}

TEST_P(DiskFaultTest, AFullDiskIsFoundAtTheStart) {
  const auto calls = std::make_shared<FaultySystemCalls>();
  calls->Fail(Call::kAllocate, 2, ENOSPC);
  EXPECT_THAT(TrainWithFaults(calls, GetParam())[0],
              AllOf(FailsWith("No space left"), FailsWith(SwapDirectory())));
  EXPECT_EQ(calls->count(Call::kWrite), 0);

  calls->Heal();
  const int64_t before = calls->count(Call::kAllocate);
  calls->Shorten(4096);
  EXPECT_OK(TrainWithFaults(calls, GetParam())[0]);
  EXPECT_EQ(calls->count(Call::kAllocate) - before, 2);  // One for each file, and none later.
}

INSTANTIATE_TEST_SUITE_P(Both, DiskFaultTest, testing::Values(IoOptions::URING, IoOptions::THREADS),
                         [](const auto& info) { return IoOptions::Backend_Name(info.param); });

TEST(Offload, ASecondFaultOfTheDiskIsReportedAsTheFirst) {
  RunRanks({1, DeviceKind::kCpu}, [](Group group, TestDevice& /*test*/, int /*rank*/) {
    const auto calls = std::make_shared<FaultySystemCalls>();
    const OffloadResources resources = With(calls, IoOptions::THREADS);
    const auto file = SwapFile::Create(*resources.io, SwapDirectory(), 0, kPageBytes, group.fail);
    ASSERT_OK(file);
    for (const int error : {ENOSPC, EIO}) {
      calls->Heal();
      calls->Fail(Call::kAllocate, 1, error);
      EXPECT_THAT((*file)->Reserve(kPageBytes), FailsWith("No space left"));
    }
  });
}

TEST(Offload, AFailedDiskStopsAllGpus) {
  const EngineOptions options = Offloaded(3, {5000}, Tier::DISK, Tier::DISK);
  RunRanks({2, DeviceKind::kSimulated}, [&](Group group, TestDevice& test, int rank) {
    const auto calls = std::make_shared<FaultySystemCalls>();
    TestRank engine(options, std::move(group), test, With(calls, IoOptions::AUTO));
    absl::Status status = TrainStep(engine, 0);
    if (rank == 1) calls->FlipBit(1);
    if (status.ok()) status = TrainStep(engine, 1);
    EXPECT_THAT(status, AllOf(FailsWith("rank 1 cannot read"), FailsWith("is damaged")));
  });
}

// What the error for a budget of `given` asks for.
int64_t SmallestBudget(EngineOptions options, const TestJob& job, Memory memory, int64_t given) {
  MemoryBudget& budget = *options.mutable_memory_budget();
  memory == Memory::kHost ? budget.set_host(given) : budget.set_device(given);
  std::atomic<int64_t> smallest = 0;
  RunRanks(job, [&](Group group, TestDevice& test, int /*rank*/) {
    const absl::Status status = Engine::Create(options, test.Take(), std::move(group)).status();
    ASSERT_TRUE(absl::IsInvalidArgument(status)) << status;
    const std::vector<std::string> parts = absl::StrSplit(status.message(), "can be met is ");
    smallest = std::stoll(parts.at(1));
  });
  return smallest;
}

TEST(Budget, TheSmallestThatIsNamedIsEnoughAndAllOfItIsNeeded) {
  const std::vector<int64_t> sizes = {60000, 50000, 40000};
  for (const DeviceKind kind : {DeviceKind::kCpu, DeviceKind::kSimulated}) {
    for (const Tier tier : {Tier::DEVICE, Tier::HOST, Tier::DISK}) {
      SCOPED_TRACE(absl::StrCat(NameOf(kind), Tier_Name(tier)));
      EngineOptions options = Offloaded(3, sizes, tier, tier);
      options.set_reduce_bucket_size(1 << 20);
      options.set_prefetch_size(1 << 20);
      options.set_chunk_bytes(0);
      const TestJob job = {2, kind};
      const int64_t device = SmallestBudget(options, job, Memory::kDevice, 1);
      EXPECT_EQ(SmallestBudget(options, job, Memory::kDevice, device - 1), device);
      const bool two = kind != DeviceKind::kCpu && tier != Tier::DEVICE;
      const int64_t host = two ? SmallestBudget(options, job, Memory::kHost, 1) : device;
      options.mutable_memory_budget()->set_device(device);
      options.mutable_memory_budget()->set_host(host);
      RunRanks(job, [&](Group group, TestDevice& test, int /*rank*/) {
        TestRank engine(options, std::move(group), test);
        for (int step = 0; step < 2; ++step) ASSERT_OK(TrainStep(engine, step));
        engine.ExpectWeight(P(2), Expected(sizes[2], 2));
        const PerMemory<int64_t> peaks = engine->planning().ledger().peaks();
        const int64_t held = peaks.device + engine->planning().peaks().waiting_gradient_bytes;
        EXPECT_LE(held, device);
        EXPECT_GT(held, device / 2);
        EXPECT_LE(peaks.host, host);
        EXPECT_GE(peaks.host, two ? host - 4096 : 0);
      });
    }
  }
}

TEST(Budget, StateThatWasNotForeseenCannotExceedIt) {
  EngineOptions options = TestOptions(1, {100000});
  options.mutable_memory_budget()->set_host(SmallestBudget(options, {1}, Memory::kHost, 1));
  RunRanks({1}, [&](Group group, TestDevice& test, int /*rank*/) {
    TestRank engine(options, std::move(group), test);
    EXPECT_THAT(TrainStep(engine, 0),
                AllOf(FailsWith("of first moments"), FailsWith("memory_budget.host")));
  });
}

}  // namespace
}  // namespace shardline
