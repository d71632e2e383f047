// What the communicators of every group must do.

#include "comm/collective/communicator.h"

#include <numeric>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "comm/testing/test_ranks.h"
#include "core/base/test_matchers.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;
using Floats = std::vector<float>;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::FloatEq;

auto Kinds() {
  return testing::Values(DeviceKind::kQueuedCpu, DeviceKind::kSimulated, DeviceKind::kGpu);
}

float Value(int rank, int64_t index) {
  return static_cast<float>(int64_t{10000} * (rank + 1) + index);
}

// What `rank` must find at `index` after the operation, when pieces have `count` elements.
float Expected(Kind kind, int size, int rank, int64_t count, int64_t index) {
  const int piece = static_cast<int>(index / count);
  if (kind == Kind::kBroadcast) return Value(size - 1, index);
  if (kind == Kind::kAllGather) return Value(piece, index % count);
  if (kind == Kind::kAllToAll) return Value(piece, rank * count + index % count);
  float sum = 0;
  for (int peer = 0; peer < size; ++peer) {
    sum += Value(peer, index + (kind == Kind::kReduceScatter ? rank * count : 0));
  }
  return sum;
}

class CollectivesTest : public testing::TestWithParam<std::tuple<DeviceKind, int>> {};

TEST_P(CollectivesTest, MoveAndSumExactlyAloneAndTogether) {
  const auto [kind_of_device, size] = GetParam();
  RunRanks({size, kind_of_device}, [size](Group group, TestDevice& test, int rank) {
    const auto stream = *test.device().CreateStream();
    for (const Kind kind : {Kind::kBroadcast, Kind::kAllGather, Kind::kAllToAll,
                            Kind::kReduceScatter, Kind::kAllReduce}) {
      for (const auto& counts : {std::vector{0}, {257}, {1, 255, 0, 256, 2001}}) {
        std::vector<Collective> calls;
        std::vector<std::tuple<Buffer, Buffer, Floats>> cases;
        for (const int64_t count : counts) {
          Floats values(size * count + 1);
          std::iota(values.begin(), values.end(), Value(rank, 0));
          auto& [send, receive, expected] =
              cases.emplace_back(test.Upload(values), test.Upload(values), values);
          calls.push_back({kind, "a test", send.data(), receive.data(), 4 * count, size - 1});
          for (int64_t i = 0; i < calls.back().receive_bytes(size) / 4; ++i) {
            expected[i] = Expected(kind, size, rank, count, i);
          }
        }
        stream->WaitFor(test.compute());
        group.reduce->LaunchTogether(*stream, calls);
        test.compute().WaitFor(*stream);
        for (const auto& [send, receive, expected] : cases) {
          EXPECT_EQ(test.Download<float>(receive), expected) << Describe(calls.back());
        }
      }
    }
  });
}

TEST_P(CollectivesTest, AverageGatherInPlaceAndBarrier) {
  const auto [kind_of_device, size] = GetParam();
  RunRanks({size, kind_of_device}, [size](Group group, TestDevice& test, int rank) {
    constexpr int64_t kCount = 16'704;  // A length whose end NCCL's one-rank average has missed.
    const auto own = static_cast<float>(rank + 1);
    const Buffer all = test.Upload(Floats(kCount, own));
    const Buffer pieces = test.Upload(Floats(size * kCount, own));
    const Buffer gathered = test.Upload(Floats(size * kCount));
    float* piece = gathered.as<float>() + rank * kCount;
    for (const Collective& call : std::vector<Collective>{
             {Kind::kAllReduce, "all", nullptr, all.data(), all.size(), 0, ReduceOp::kAverage},
             {Kind::kReduceScatter, "piece", pieces.data(), piece, all.size(), 0,
              ReduceOp::kAverage},
             {.label = "a barrier"},
             {Kind::kAllGather, "pieces", piece, gathered.data(), all.size()}}) {
      group.gather->Launch(test.compute(), call);
    }
    for (const Buffer& result : {all, gathered}) {
      EXPECT_THAT(test.Download<float>(result), Each(FloatEq(static_cast<float>(size + 1) / 2)));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(All, CollectivesTest, testing::Combine(Kinds(), testing::Range(1, 5)),
                         [](const auto& info) {
                           return absl::StrCat(NameOf(std::get<0>(info.param)),
                                               std::get<1>(info.param));
                         });

class FailureTest : public testing::TestWithParam<DeviceKind> {
 protected:
  // Leaves the real NCCL the time to start.
  static double ShortTimeout() { return GetParam() == DeviceKind::kGpu ? 15 : 2; }
};

absl::Status Sum(Group& group, TestDevice& test, int64_t bytes) {
  const Buffer data = test.Upload(Floats(9));
  group.reduce->Launch(test.compute(), {Kind::kAllReduce, "sum", nullptr, data.data(), bytes});
  absl::Status status = test.compute().Synchronize();
  status.Update(group.control->Run({.label = "the step"}));
  return status;
}

TEST_P(FailureTest, MismatchListsEveryCallOnEveryRankAndSticks) {
  RunRanks({3, GetParam()}, [](Group group, TestDevice& test, int rank) {
    for (int i = 0; i < 5; ++i) group.reduce->Launch(test.compute(), {.label = "before"});
    const auto table = AllOf(FailsWith("rank 0, 2: sum (all-reduce, 32 bytes)"),
                             FailsWith("rank 1: sum (all-reduce, 36 bytes)"));
    const Buffer data = test.Upload(Floats(9));
    group.reduce->Launch(test.compute(),
                         {Kind::kAllReduce, "sum", nullptr, data.data(), rank == 1 ? 36 : 32});
    group.control->Run({.label = "the step"}).IgnoreError();
    EXPECT_THAT(test.compute().Synchronize(), table);
    EXPECT_THAT(Sum(group, test, 4), table);
  });
}

TEST_P(FailureTest, StalledRankIsNamedAtTheDeadline) {
  RunRanks({3, GetParam(), ShortTimeout()}, [](Group group, TestDevice& test, int rank) {
    ASSERT_OK(Sum(group, test, 4));
    if (rank == 2) absl::SleepFor(absl::Seconds(ShortTimeout() + 2));
    EXPECT_THAT(Sum(group, test, 32),
                AllOf(FailsWith("in sum"), FailsWith("rank 2 did not arrive")));
  });
}

TEST_P(FailureTest, RankThatLeavesIsNamed) {
  RunRanks({2, GetParam()}, [](Group group, TestDevice& test, int rank) {
    ASSERT_OK(Sum(group, test, 4));
    if (rank == 1) return;
    EXPECT_THAT(Sum(group, test, 32), AllOf(FailsWith("rank 1 exited"), FailsWith("sum")));
  });
}

TEST_P(FailureTest, AbortEndsAWait) {
  RunRanks({2, GetParam()}, [](Group group, TestDevice& test, int rank) {
    ASSERT_OK(Sum(group, test, 4));
    if (rank == 1) return absl::SleepFor(absl::Seconds(0.5));
    group.reduce->Launch(test.compute(), {.label = "alone"});
    group.reduce->Abort();
    EXPECT_THAT(test.compute().Synchronize(), FailsWith("rank 0 exited or closed"));
  });
}

INSTANTIATE_TEST_SUITE_P(All, FailureTest, Kinds(),
                         [](const auto& info) { return NameOf(info.param); });

}  // namespace
}  // namespace shardline
