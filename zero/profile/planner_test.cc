#include "zero/planner/planner.h"

#include <algorithm>
#include <cstdint>
#include <random>
#include <tuple>
#include <vector>

#include "core/base/math.h"
#include "core/base/test_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "zero/layout/test_options.h"
#include "zero/profile/probe.h"

namespace shardline {
namespace {

constexpr int64_t kMillion = 1 << 20;

// Four ranks, four passes a step, and a link as slow as the computation.
PlanRequest Request(const std::vector<int64_t>& sizes, int64_t limit = INT64_MAX) {
  PlanRequest request;
  EngineOptions& options = *request.mutable_options() = TestOptions(3, sizes);
  options.set_reduce_bucket_size(kMillion / 4);
  options.set_prefetch_size(4 * kMillion);
  options.set_moments(2);
  options.set_passes(4);
  PlannerOptions& planner = *options.mutable_planner();
  planner.mutable_limit()->set_device(limit);
  planner.set_prefetches(true);
  planner.set_keeps(true);
  planner.set_defers(true);
  request.set_world_size(4);
  *request.mutable_machine() = AssumedMachine(false);
  request.mutable_machine()->set_link_rate(1e9);
  const auto add = [&](Trace::Event::Kind kind, int index) {
    Trace::Event& event = *request.mutable_trace()->add_events();
    event.set_kind(kind);
    event.set_param(index);
    event.set_seconds(3e-9 * static_cast<double>(sizes[index]));
  };
  for (int index = 0; index < std::ssize(sizes); ++index) add(Trace::Event::USE, index);
  request.mutable_trace()->add_events()->set_kind(Trace::Event::BACKWARD);
  for (int index = static_cast<int>(sizes.size()) - 1; index >= 0; --index) {
    add(Trace::Event::USE, index);
    add(Trace::Event::GRADIENT, index);
  }
  return request;
}

std::vector<int64_t> Eight() { return std::vector(8, kMillion); }

int64_t BytesIn(const Forecast& forecast, Tier tier) {
  int64_t total = 0;
  for (const MemoryUse& use : forecast.memory()) total += use.tier() == tier ? use.bytes() : 0;
  return total;
}

void Limit(PlanRequest& request, int64_t bytes) {
  request.mutable_options()->mutable_planner()->mutable_limit()->set_device(bytes);
}

TEST(Planner, WithRoomEachByteTravelsOnceAStep) {
  const Forecast forecast = *MakePlan(Request(Eight()));
  EXPECT_TRUE(forecast.fits());
  EXPECT_EQ(forecast.plan().kept_size(), 8);
  EXPECT_EQ(forecast.plan().deferred_size(), 8);
  EXPECT_EQ(forecast.gathered_bytes(), 8 * kMillion * 3);
  EXPECT_EQ(forecast.reduced_bytes(), 8 * kMillion * 3);
  EXPECT_LT(forecast.step_seconds(), 1.1 * forecast.compute_seconds());
}

TEST(Planner, WithNoPassesNothingOverlapsAGather) {
  PlanRequest request = Request(Eight());
  request.mutable_options()->mutable_planner()->Clear();
  const Forecast forecast = *MakePlan(request);
  EXPECT_EQ(forecast.gathered_bytes(), kMillion * 8 * 8 * 3);
  EXPECT_EQ(forecast.reduced_bytes(), kMillion * 4 * 8 * 3);
  EXPECT_GT(forecast.step_seconds(), forecast.compute_seconds() + 1e-9 * 8 * 8 * kMillion * 3);
}

TEST(Planner, LongWindowsAreExtrapolated) {
  PlanRequest request = Request(Eight(), 48 * kMiB);
  request.mutable_options()->set_passes(16);
  const Forecast played = *MakePlan(request);
  request.mutable_options()->set_passes(1600);
  const Forecast scaled = *MakePlan(request);
  EXPECT_NEAR(scaled.compute_seconds() / played.compute_seconds(), 100, 1e-6);
  EXPECT_NEAR(scaled.step_seconds() / played.step_seconds(), 100, 5);
}

TEST(Planner, MoreMemoryIsNeverMuchSlowerAndNoLimitIsExceeded) {
  for (int seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    std::vector<int64_t> sizes(30);
    for (int64_t& size : sizes)
      size = static_cast<int64_t>(1 + random() % 8) << (12 + random() % 7);
    PlanRequest request = Request(sizes);
    if (seed % 2 == 1) {
      Offload(*request.mutable_options(), Tier::DISK, Tier::HOST);
      request.mutable_options()->set_chunk_bytes(0);
      request.mutable_options()->mutable_planner()->set_moves_state(true);
      request.mutable_options()->mutable_planner()->set_moves_weights(true);
    }
    const int64_t ample = BytesIn(*MakePlan(request), Tier::DEVICE);
    double fastest = 1e9;
    for (int64_t limit = ample / 8; limit <= ample; limit += ample / 8) {
      Limit(request, limit);
      const Forecast forecast = *MakePlan(request);
      EXPECT_EQ(forecast.fits(), BytesIn(forecast, Tier::DEVICE) <= limit) << seed;
      if (!forecast.fits()) continue;
      EXPECT_LT(forecast.step_seconds(), 1.03 * fastest) << seed;
      fastest = std::min(fastest, forecast.step_seconds());
    }
    EXPECT_LT(fastest, 1e9) << seed;
  }
}

TEST(Planner, StateIsOffloadedOnlyAsFarAsTheLimitsDemand) {
  PlanRequest request = Request(Eight());
  EngineOptions& options = *request.mutable_options();
  Offload(options, Tier::DISK, Tier::DEVICE);
  options.mutable_planner()->Clear();
  const Forecast base = *MakePlan(request);
  EXPECT_THAT(base.plan().state_tiers(), testing::Each(Tier::DISK));
  options.mutable_planner()->set_moves_state(true);
  EXPECT_THAT(MakePlan(request)->plan().state_tiers(), testing::Each(Tier::DEVICE));

  // Each parameter has 3 MiB of state on a rank.
  options.set_prefetch_size(0);
  Limit(request, BytesIn(base, Tier::DEVICE) + 7 * kMiB);
  options.mutable_planner()->mutable_limit()->set_host(BytesIn(base, Tier::HOST) + 10 * kMiB);
  const auto tiers = MakePlan(request)->plan().state_tiers();
  EXPECT_EQ(std::ranges::count(tiers, Tier::DEVICE), 2);
  EXPECT_EQ(std::ranges::count(tiers, Tier::HOST), 3);
}

TEST(Planner, ActivationsAreOffloadedOnlyAsFarAsTheLimitDemands) {
  PlanRequest request = Request(Eight());
  request.mutable_options()->set_prefetch_size(0);
  PlannerOptions& planner = *request.mutable_options()->mutable_planner();
  planner.Clear();
  planner.mutable_offload_activations()->set_tier(Tier::HOST);
  request.mutable_trace()->set_movable_bytes(100 * kMiB);
  const Forecast ample = *MakePlan(request);
  EXPECT_EQ(ample.plan().offloaded_activation_bytes(), 0);
  Limit(request, BytesIn(ample, Tier::DEVICE) - 30 * kMiB);
  EXPECT_EQ(MakePlan(request)->plan().offloaded_activation_bytes(), 30 * kMiB);
}

TEST(Planner, TheStageRisesAndStateLeavesAsMemoryShrinks) {
  PlanRequest request = Request(std::vector(32, kMillion));
  request.mutable_options()->set_passes(1);
  request.clear_trace();
  Offload(*request.mutable_options(), Tier::DISK, Tier::DISK);
  const auto choose = [&](int64_t mib) {
    Limit(request, mib * kMiB);
    const Forecast forecast = *ChooseStage(request);
    return std::tuple(forecast.fits(), forecast.stage(), forecast.state_tier(),
                      forecast.weight_tier());
  };
  EXPECT_EQ(choose(1000), std::tuple(true, 1, Tier::DEVICE, Tier::DEVICE));
  EXPECT_EQ(choose(230), std::tuple(true, 3, Tier::DEVICE, Tier::DEVICE));
  EXPECT_EQ(choose(30), std::tuple(true, 3, Tier::HOST, Tier::HOST));
  request.mutable_options()->mutable_planner()->mutable_limit()->set_host(8 * kMiB);
  EXPECT_EQ(choose(30), std::tuple(true, 3, Tier::DISK, Tier::DISK));
  EXPECT_EQ(choose(1), std::tuple(false, 3, Tier::DISK, Tier::DISK));
}

TEST(Planner, WhereNothingFitsASmallModelDoesNotPayForStaging) {
  PlanRequest request = Request({4096, 4096}, 1);
  request.mutable_machine()->set_on_host(true);
  Offload(*request.mutable_options(), Tier::DISK, Tier::DISK);
  const Forecast forecast = *ChooseStage(request);
  EXPECT_EQ(forecast.state_tier(), Tier::DEVICE);
  EXPECT_EQ(forecast.weight_tier(), Tier::DEVICE);
}

// Nothing is kept or deferred. Two runs of two ranks have a fast link each, and a slow one between.
PlanRequest OnTwoHosts() {
  PlanRequest request = Request(Eight());
  request.mutable_options()->mutable_planner()->set_keeps(false);
  request.mutable_options()->mutable_planner()->set_defers(false);
  Machine::Links& links = *request.mutable_machine()->add_domains();
  links.mutable_replicas()->set_rate(1e9);
  links.mutable_secondary()->set_rate(1e12);
  return request;
}

PlanRequest Hybrid() {
  PlanRequest request = OnTwoHosts();
  request.mutable_options()->mutable_mesh()->set_shard_size(2);
  request.mutable_machine()->set_link_rate(1e12);
  request.mutable_machine()->set_link_latency_seconds(0);
  return request;
}

constexpr int64_t kModelBytes = 8 * kMillion * 4;

auto TrafficOf(const Forecast& forecast, int domain) {
  const Forecast::Traffic& traffic = forecast.domains(domain);
  return std::vector{traffic.gather(), traffic.secondary(), traffic.reduce(), traffic.replicas()};
}

TEST(Planner, ReplicasExchangeEachShardOnceAWindow) {
  PlanRequest request = Hybrid();
  const int64_t half = kModelBytes / 2;
  EXPECT_THAT(TrafficOf(*MakePlan(request), 0), testing::ElementsAre(8 * half, 0, 4 * half, half));
  EXPECT_EQ(MakePlan(request)->reduced_bytes(), 5 * half);
  request.mutable_options()->set_passes(400);
  EXPECT_EQ(MakePlan(request)->domains(0).replicas(), half);
  request.mutable_options()->set_communication_type(ParamSpec::BFLOAT16);
  EXPECT_EQ(MakePlan(request)->domains(0).replicas(), half / 2);
}

TEST(Planner, ReplicasStartWithTheLastPassAndDelayOnlyTheUpdate) {
  PlanRequest request = Hybrid();
  const double compute = MakePlan(request)->compute_seconds();
  // Of a pass's 24 equal events, the last 14 come after its first gradient.
  const double first_gradient = compute * (1 - 14.0 / 24 / 4);
  for (const double rate : {1e9, 1e7}) {
    request.mutable_machine()->mutable_domains(0)->mutable_replicas()->set_rate(rate);
    const double exchange = static_cast<double>(kModelBytes) / 2 / rate;
    const double expected = std::max(compute + exchange / 8, first_gradient + exchange);
    EXPECT_NEAR(MakePlan(request)->step_seconds(), expected, 0.01 * compute) << rate;
  }
}

TEST(Planner, SecondaryGroupsTakeAllGathersButTheFirst) {
  PlanRequest request = OnTwoHosts();
  const Forecast flat = *MakePlan(request);
  request.mutable_options()->mutable_mesh()->set_secondary_size(2);
  const Forecast forecast = *MakePlan(request);
  const int64_t others = kModelBytes / 4 * 3;
  EXPECT_THAT(TrafficOf(flat, 0), testing::ElementsAre(8 * others, 0, 4 * others, 0));
  EXPECT_THAT(TrafficOf(forecast, 0),
              testing::ElementsAre(others, 7 * kModelBytes / 2, 4 * others, 0));
  EXPECT_LT(forecast.step_seconds(), flat.step_seconds());
}

TEST(Planner, ExpertsTravelInTheirOwnDomain) {
  PlanRequest request = OnTwoHosts();
  EngineOptions& options = *request.mutable_options();
  MeshOptions::Domain& experts = *options.mutable_mesh()->add_domains();
  for (const int piece : {0, 1, 0, 1}) experts.add_pieces(piece);
  options.mutable_params(3)->set_domain(1);
  const int64_t half = 2 * kMillion;
  const Forecast sharded = *MakePlan(request);
  EXPECT_EQ(sharded.domains(0).reduce(), kMillion * 4 * 7 * 3);
  EXPECT_THAT(TrafficOf(sharded, 1), testing::ElementsAre(8 * half, 0, 4 * half, 0));
  request.mutable_machine()->add_domains()->mutable_gather()->set_rate(1e6);
  EXPECT_GT(MakePlan(request)->step_seconds(), 12 * half / 1e6);
  options.mutable_mesh()->set_shard_size(2);
  EXPECT_THAT(TrafficOf(*MakePlan(request), 1), testing::ElementsAre(0, 0, 0, 2 * half));
}

TEST(Planner, RefusesWhatItCannotPlan) {
  PlanRequest uneven = Request(Eight());
  uneven.mutable_options()->mutable_mesh()->set_shard_size(3);
  EXPECT_THAT(MakePlan(uneven).status(), FailsWith("does not divide"));
  PlanRequest request = Request(Eight());
  request.mutable_trace()->add_events()->set_param(8);
  EXPECT_THAT(MakePlan(request).status(), FailsWith("no parameter 8"));
  request.mutable_machine()->set_disk_rate(0);
  EXPECT_THAT(MakePlan(request).status(), FailsWith("rates must be positive"));
  request.set_world_size(0);
  EXPECT_THAT(MakePlan(request).status(), FailsWith("world_size"));
}

}  // namespace
}  // namespace shardline
