#include "comm/shm_group.h"

#include <sys/wait.h>

#include <csignal>
#include <latch>
#include <numeric>
#include <vector>

#include "comm/test_ranks.h"
#include "core/cpu_stream.h"
#include "core/test_matchers.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;
using ::testing::AllOf;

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

class CollectivesTest : public testing::TestWithParam<int> {};

TEST_P(CollectivesTest, MoveAndSumExactly) {
  const int size = GetParam();
  RunRanks(size, [&](Group group, int rank) {
    const auto stream = MakeQueuedStream(absl::Microseconds(100), rank);
    for (const Kind kind : {Kind::kBroadcast, Kind::kAllGather, Kind::kAllToAll,
                            Kind::kReduceScatter, Kind::kAllReduce}) {
      for (const int64_t count : {0, 1, 255, 256, 257, 2001}) {
        std::vector<float> send(size * count + 1);
        std::iota(send.begin(), send.end(), Value(rank, 0));
        std::vector<float> receive = send;
        group.reduce->Launch(*stream,
                             {kind, "a test", send.data(), receive.data(), 4 * count, size - 1});
        ASSERT_OK(stream->Synchronize());
        const bool wide = kind == Kind::kAllGather || kind == Kind::kAllToAll;
        for (int64_t i = 0; i < count * (wide ? size : 1); ++i) {
          send[i] = Expected(kind, size, rank, count, i);
        }
        ASSERT_EQ(receive, send) << Describe({kind, "a test", nullptr, nullptr, 4 * count});
      }
    }
  });
}

TEST_P(CollectivesTest, SharedMemoryIsTheSameOnAllRanks) {
  const int size = GetParam();
  RunRanks(size, [&](Group group, int rank) {
    for (const int64_t bytes : {64, 5 << 20}) {
      const Buffer memory = *group.shared_memory->Allocate(bytes, "a test");
      char* end = memory.data() + bytes - size;
      EXPECT_EQ(end[rank], 0);
      end[rank] = static_cast<char>('a' + rank);
      ASSERT_OK(group.control->Run({.label = "a test"}));
      EXPECT_EQ(std::string(end, size), std::string("abcd", size));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, CollectivesTest, testing::Values(1, 2, 3, 4));

TEST(ShmGroup, ChannelsDoNotWaitForEachOther) {
  RunRanks(2, [](Group group, int rank) {
    const auto stream = MakeQueuedStream();
    if (rank == 0) group.gather->Launch(*stream, {.label = "first"});
    EXPECT_OK(group.control->Run({.label = "second"}));
    if (rank == 1) group.gather->Launch(*stream, {.label = "first"});
    EXPECT_OK(stream->Synchronize());
  });
}

TEST(ShmGroup, MismatchListsEveryCallOnEveryRankAndSticks) {
  RunRanks(3, [](Group group, int rank) {
    std::vector<float> data(9);
    const auto table = AllOf(FailsWith("rank 0, 2: sum (all-reduce, 32 bytes)"),
                             FailsWith("rank 1: sum (all-reduce, 36 bytes)"));
    EXPECT_THAT(
        group.control->Run({Kind::kAllReduce, "sum", nullptr, data.data(), rank == 1 ? 36 : 32}),
        table);
    EXPECT_THAT(group.control->Run({.label = "later"}), table);
  });
}

TEST(ShmGroup, StalledRankIsNamedAtTheDeadline) {
  std::latch failed(2);
  const auto body = [&](Group group, int rank) {
    if (rank == 2) failed.wait();
    EXPECT_THAT(group.control->Run({.label = "the step"}),
                FailsWith("in the step: rank 2 did not arrive"));
    if (rank != 2) failed.count_down();
  };
  RunRanks(3, body, /*timeout_s=*/2);
}

TEST(ShmGroup, RankThatLeavesIsNamed) {
  RunRanks(2, [](Group group, int rank) {
    if (rank == 1) return;
    EXPECT_THAT(group.control->Run({.label = "the step"}), FailsWith("rank 1 exited"));
  });
}

TEST(ShmGroup, KilledRankIsNamed) {
  ShmOptions options = TestShmOptions(2, 60);
  const pid_t child = fork();
  options.set_rank(child == 0 ? 1 : 0);
  absl::StatusOr<Group> group = ConnectShmGroup(options);
  if (child == 0) raise(SIGKILL);
  ASSERT_OK(group);
  EXPECT_THAT(group->control->Run({.label = "the step"}), FailsWith("rank 1 exited"));
  waitpid(child, nullptr, 0);
}

TEST(ShmGroup, AbortEndsAWait) {
  std::latch done(2);
  RunRanks(2, [&](Group group, int rank) {
    if (rank == 0) {
      const auto stream = MakeQueuedStream();
      group.gather->Launch(*stream, {.label = "a gather"});
      group.gather->Abort();
      EXPECT_THAT(stream->Synchronize(), FailsWith("rank 0 exited or closed"));
    }
    done.arrive_and_wait();
  });
}

TEST(ShmGroup, RankThatNeverJoinsIsNamed) {
  ShmOptions options = TestShmOptions(3, 0.1);
  EXPECT_THAT(ConnectShmGroup(options), FailsWith("rank 1, 2 did not join"));
  options.set_rank(1);
  EXPECT_THAT(ConnectShmGroup(options), FailsWith("rank 0 did not join"));
  options.set_rank(3);
  EXPECT_THAT(ConnectShmGroup(options), FailsWith("no rank 3"));
}

}  // namespace
}  // namespace shardline
