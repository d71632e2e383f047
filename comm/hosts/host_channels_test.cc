#include "comm/hosts/host_channels.h"

#include <sys/wait.h>

#include <csignal>
#include <string>
#include <vector>

#include "comm/testing/test_ranks.h"
#include "core/base/test_matchers.h"
#include "core/cpu/cpu_stream.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;
using ::testing::AllOf;

TEST(HostChannels, SharedMemoryIsTheSameOnAllRanks) {
  const int size = 3;
  RunRanks({size}, [&](Group group, TestDevice& /*test*/, int rank) {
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

TEST(HostChannels, ChannelsDoNotWaitForEachOther) {
  RunRanks({2}, [](Group group, TestDevice& /*test*/, int rank) {
    const auto stream = MakeQueuedStream();
    if (rank == 0) group.gather->Launch(*stream, {.label = "first"});
    EXPECT_OK(group.control->Run({.label = "second"}));
    if (rank == 1) group.gather->Launch(*stream, {.label = "first"});
    EXPECT_OK(stream->Synchronize());
  });
}

TEST(HostChannels, ControlMismatchListsEveryCallOnEveryRankAndSticks) {
  RunRanks({3}, [](Group group, TestDevice& /*test*/, int rank) {
    std::vector<float> data(9);
    const auto table = AllOf(FailsWith("rank 0, 2: sum (all-reduce, 32 bytes)"),
                             FailsWith("rank 1: sum (all-reduce, 36 bytes)"));
    EXPECT_THAT(
        group.control->Run({Kind::kAllReduce, "sum", nullptr, data.data(), rank == 1 ? 36 : 32}),
        table);
    EXPECT_THAT(group.control->Run({.label = "later"}), table);
  });
}

TEST(HostChannels, RanksThatFailAtOnceGiveTheSameCause) {
  for (int round = 0; round < 20; ++round) {
    std::vector<absl::Status> first(2);
    RunRanks({2}, [&](Group group, TestDevice& /*test*/, int rank) {
      // A long report takes long to write.
      const absl::Status cause = absl::InternalError(std::string(500'000, rank == 0 ? 'a' : 'b'));
      ASSERT_OK(group.control->Run({.label = "the start"}));
      first[rank] = group.fail(cause);
    });
    ASSERT_FALSE(first[0].ok());
    ASSERT_TRUE(first[0] == first[1]) << "in round " << round;
  }
}

TEST(HostChannels, KilledRankIsNamed) {
  ConnectionOptions options = TestConnectionOptions(2, 60);
  const pid_t child = fork();
  options.set_rank(child == 0 ? 1 : 0);
  absl::StatusOr<HostChannels> group = ConnectOneHost(options);
  if (child == 0) raise(SIGKILL);
  ASSERT_OK(group);
  EXPECT_THAT(group->control->Run({.label = "the step"}), FailsWith("rank 1 exited"));
  waitpid(child, nullptr, 0);
}

TEST(HostChannels, RankThatNeverJoinsIsNamed) {
  ConnectionOptions options = TestConnectionOptions(3, 0.1);
  EXPECT_THAT(ConnectOneHost(options), FailsWith("rank 1, 2 did not join"));
  options.set_rank(1);
  EXPECT_THAT(ConnectOneHost(options), FailsWith("rank 0 did not join"));
  options.set_rank(3);
  EXPECT_THAT(ConnectOneHost(options), FailsWith("no rank 3"));
}

}  // namespace
}  // namespace shardline
