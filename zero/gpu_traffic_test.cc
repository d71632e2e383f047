// How gradients travel between simulated GPUs: their bytes, and the sums that arrive.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "comm/testing/test_ranks.h"
#include "core/base/test_matchers.h"
#include "gtest/gtest.h"
#include "zero/engine.h"
#include "zero/layout/test_options.h"

namespace shardline {
namespace {

using Hosts = std::vector<std::vector<int>>;
using Halves = std::vector<uint16_t>;

// The first takes several rounds, and the others share one.
constexpr std::array<int64_t, 3> kSizes = {12288, 700, 67};

float Widen(uint16_t bits, ParamSpec::Type type) {
  return type == ParamSpec::FLOAT16 ? static_cast<float>(std::bit_cast<_Float16>(bits))
                                    : std::bit_cast<float>(uint32_t{bits} << 16);
}

// Positive, with all bits of the mantissa in use. In fp16 the sum of any two overflows.
Halves GradientOf(int rank, int index, ParamSpec::Type type) {
  std::mt19937 random(10 * rank + index);
  Halves values(kSizes[index]);
  for (uint16_t& bits : values) {
    bits = type == ParamSpec::FLOAT16 ? 0x7800 + random() % 0x400 : 0x3F00 + random() % 0x100;
  }
  return values;
}

struct Outcome {
  // Sent by all ranks, over the bytes of one rank's gradients.
  double within_hosts;
  double between_hosts;
  double error;  // The largest relative one of an average.
};

Outcome Reduce(const Hosts& hosts, int stage, ParamSpec::Type type,
               const std::function<void(EngineOptions&)>& change = nullptr) {
  int ranks = 0;
  for (const std::vector<int>& host : hosts) ranks += static_cast<int>(host.size());
  EngineOptions options = TestOptions(stage, {kSizes.begin(), kSizes.end()});
  options.set_reduction(EngineOptions::LIBRARY);
  options.set_reduce_bucket_size(4608);
  for (ParamSpec& param : *options.mutable_params()) param.set_type(type);
  if (change) change(options);

  std::vector<Outcome> outcomes(ranks);
  const auto body = [&](Group group, TestDevice& test, int rank) {
    const auto engine = *Engine::Create(options, test.Take(), std::move(group));
    const auto sent_to = [&](const std::vector<int>& host) {
      double bytes = 0;
      for (const int peer : host) {
        if (peer != rank) bytes += test.gpu().calls(absl::StrCat("bytes to ", peer));
      }
      return bytes / (2 * static_cast<double>(kSizes[0] + kSizes[1] + kSizes[2]));
    };
    const auto count = [&](double sign) {
      for (const std::vector<int>& host : hosts) {
        const bool home = std::ranges::count(host, rank) == 1;
        (home ? outcomes[rank].within_hosts : outcomes[rank].between_hosts) += sign * sent_to(host);
      }
    };
    EXPECT_GT(test.gpu().calls("ncclSend"), 0) << "peers must be connected before training";
    count(-1);
    ASSERT_OK(engine->BeginBackward(true));
    for (const int index : {2, 1, 0}) {
      ASSERT_OK(engine->Reduce(P(index), test.Upload(GradientOf(rank, index, type))));
    }
    ASSERT_OK(engine->EndBackward());
    count(1);

    for (int index = 0; index < std::ssize(kSizes); ++index) {
      std::vector<double> expected(kSizes[index]);
      for (int peer = 0; peer < ranks; ++peer) {
        const Halves theirs = GradientOf(peer, index, type);
        for (size_t i = 0; i < theirs.size(); ++i) expected[i] += Widen(theirs[i], type);
      }
      const auto found = test.Download<float>(*engine->values().ReadGradient(P(index), true));
      const double divisor = options.reproducible() ? 1 : ranks;
      for (size_t i = 0; i < expected.size(); ++i) {
        const double error = std::abs(found[i] / (expected[i] / divisor) - 1);
        outcomes[rank].error = std::max(outcomes[rank].error, std::isnan(error) ? 1 : error);
      }
    }
  };
  RunRanks({.size = ranks, .kind = DeviceKind::kSimulated, .hosts = hosts}, body);
  Outcome total = {};
  for (const Outcome& own : outcomes) {
    total = {total.within_hosts + own.within_hosts, total.between_hosts + own.between_hosts,
             std::max(total.error, own.error)};
  }
  return total;
}

constexpr double kPadding = 1.08;
constexpr double kFp32Error = 3e-7;

TEST(GpuTraffic, OnOneHostSixteenBitsTravelAndTheSumIsInFp32) {
  for (const int stage : {0, 1, 2, 3}) {
    const Outcome outcome = Reduce({{0, 1, 2}}, stage, ParamSpec::BFLOAT16);
    // At stage 0 the sums come back, in twice the bytes.
    EXPECT_LE(outcome.within_hosts, 2 * (stage == 0 ? 3 : 1) * kPadding) << stage;
    EXPECT_GE(outcome.within_hosts, 2) << stage;
    EXPECT_LE(outcome.error, kFp32Error) << stage;
  }
}

TEST(GpuTraffic, EachHostSendsOneCopyWhichIsRoundedOnce) {
  for (const Hosts& hosts : std::vector<Hosts>{
           {{0, 1, 2}, {3, 4, 5}}, {{0, 3}, {1, 4}, {2, 5}}, {{0}, {1, 2, 3}, {4, 5}}}) {
    for (const auto& [type, rounding] :
         {std::pair(ParamSpec::BFLOAT16, 0x1p-8), std::pair(ParamSpec::FLOAT16, 0x1p-11)}) {
      const Outcome outcome = Reduce(hosts, 2, type);
      const auto least = static_cast<double>(hosts.size() - 1);
      EXPECT_GE(outcome.between_hosts, least);
      EXPECT_LE(outcome.between_hosts, least * kPadding);
      EXPECT_LE(outcome.error, rounding + kFp32Error);
    }
  }
}

TEST(GpuTraffic, OneRankOnEachHostIsNotRounded) {
  EXPECT_LE(Reduce({{0}, {1}, {2}}, 3, ParamSpec::BFLOAT16).error, kFp32Error);
}

TEST(GpuTraffic, StageZeroSendsLessBetweenHostsThanARingInSixteenBits) {
  const Outcome outcome = Reduce({{0, 1, 2}, {3, 4, 5}}, 0, ParamSpec::FLOAT16);
  EXPECT_LE(outcome.between_hosts, 2 * 2 * 5.0 / 6);
  EXPECT_LE(outcome.error, 2 * 0x1p-11 + kFp32Error);
}

TEST(GpuTraffic, OptionsAddNothingBetweenHosts) {
  const Hosts hosts = {{0, 1, 2}, {3, 4, 5}};
  const double usual = Reduce(hosts, 2, ParamSpec::BFLOAT16).between_hosts;
  const Outcome named = Reduce(hosts, 2, ParamSpec::BFLOAT16, [](EngineOptions& options) {
    options.set_communication_type(ParamSpec::FLOAT16);
    options.set_predivide_factor(4);
  });
  const Outcome divided = Reduce(hosts, 2, ParamSpec::BFLOAT16,
                                 [](EngineOptions& options) { options.set_predivide_factor(6); });
  for (const Outcome& outcome : {named, divided}) {
    EXPECT_EQ(outcome.between_hosts, usual);
    EXPECT_LE(outcome.error, 0x1p-8 + kFp32Error);
  }
}

TEST(GpuTraffic, AnOrderedSumAtStageZeroSendsNoRankAllGradients) {
  const Outcome outcome = Reduce({{0, 1, 2, 3, 4, 5}}, 0, ParamSpec::BFLOAT16, [](auto& options) {
    options.set_reduction(EngineOptions::ORDERED);
    options.set_reproducible(true);
  });
  EXPECT_LE(outcome.within_hosts, 5 * 3 * kPadding);
  EXPECT_LE(outcome.error, kFp32Error);
}

}  // namespace
}  // namespace shardline
