// Subgroups and parts on the host's channels, on one host and on several.

#include <functional>
#include <latch>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "comm/collective/exchange.h"
#include "comm/hosts/host_channels.h"
#include "comm/testing/fake_network.h"
#include "comm/testing/test_hosts.h"
#include "core/base/test_matchers.h"
#include "core/cpu/cpu_stream.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Not;
using enum SubgroupUse;

using MeshBody = std::function<void(Group& group, Connection& connection, int rank)>;

// No rank leaves before all are done, so that an exit hides no other failure.
void RunMesh(const Hosts& hosts, int data_ranks, const MeshBody& body) {
  std::latch done(std::ssize(hosts));
  const auto run = [&](const std::shared_ptr<Connection>& connection, int rank) {
    HostChannels channels = *OpenHostChannels(connection);
    EXPECT_OK(NarrowToPart(connection, data_ranks, channels));
    Group group = MakeHostGroup(std::move(channels));
    body(group, *connection, rank);
    done.arrive_and_wait();
  };
  RunOnHosts(hosts, run);
}

Collective SumOf(std::vector<float>& values) {
  return {.kind = Kind::kAllReduce,
          .receive = values.data(),
          .bytes = std::ssize(values) * 4,
          .scalar = Scalar::kFloat32};
}

absl::Status RunOn(Communicator& communicator, Collective call) {
  const auto stream = MakeQueuedStream();
  communicator.Launch(*stream, std::move(call));
  return stream->Synchronize();
}

class SubgroupTest : public testing::TestWithParam<Hosts> {};
INSTANTIATE_TEST_SUITE_P(Layouts, SubgroupTest,
                         testing::Values(Hosts{0, 0, 0, 0}, Hosts{0, 0, 1, 1}, Hosts{0, 1, 1, 1},
                                         Hosts{0, 1, 2, 3}),
                         NameOfHosts);

TEST_P(SubgroupTest, ThreeStreamsUseSubgroupsThatOverlap) {
  RunMesh(GetParam(), 0, [](Group& group, Connection&, int rank) {
    const Subgroup shards = *group.split({5, 5, 2, 2}, kShards);
    const Subgroup uneven = *group.split({0, 1, 0, 0}, kGathers);
    const Subgroup replicas = *group.split({0, 1, 0, 1}, kReplicas);
    EXPECT_EQ(shards.reduce->rank(), rank % 2);
    EXPECT_EQ(uneven.gather->size(), rank == 1 ? 1 : 3);
    EXPECT_EQ(uneven.reduce, nullptr);
    EXPECT_EQ(replicas.gather, nullptr);

    const auto gather = MakeQueuedStream();
    const auto reduce = MakeQueuedStream();
    const auto replicate = MakeQueuedStream();
    std::vector sums(5, std::vector<float>(70'001, static_cast<float>(1 << rank)));
    replicas.reduce->Launch(*replicate, SumOf(sums[0]));
    shards.gather->Launch(*gather, SumOf(sums[1]));
    uneven.gather->Launch(*gather, SumOf(sums[2]));
    shards.reduce->Launch(*reduce, SumOf(sums[3]));
    group.reduce->Launch(*reduce, SumOf(sums[4]));
    for (Stream* stream : {gather.get(), reduce.get(), replicate.get()}) {
      EXPECT_OK(stream->Synchronize());
    }
    const float pair = rank < 2 ? 3 : 12;
    EXPECT_THAT(sums, ElementsAre(Each(rank % 2 == 0 ? 5 : 10), Each(pair),
                                  Each(rank == 1 ? 2 : 13), Each(pair), Each(15)));
  });
}

TEST_P(SubgroupTest, PartsDoDifferentThingsAndMeetInEveryone) {
  RunMesh(GetParam(), 2, [](Group& group, Connection&, int rank) {
    EXPECT_EQ(group.control->job_rank(1), rank | 1);
    EXPECT_EQ(group.background->size(), 4);
    for (int turn = 0; turn < rank / 2 * 3; ++turn) {
      EXPECT_EQ(group.split({0, 1}, kShards)->gather->size(), 1);
      EXPECT_THAT(*Exchange<int>(*group.control, "a part", {&rank, 1}), ElementsAre(2, 3));
    }
    EXPECT_THAT(*Exchange<int>(group.all(), "all", {&rank, 1}), ElementsAre(0, 1, 2, 3));
  });
}

TEST_P(SubgroupTest, MismatchReachesTheRanksOutside) {
  RunMesh(GetParam(), 2, [](Group& group, Connection&, int rank) {
    EXPECT_OK(group.all().Run({.label = "the start"}));
    Channel& channel = rank < 2 ? group.all() : *group.control;
    absl::SleepFor(absl::Milliseconds(100));  // For all to have left the start.
    EXPECT_THAT(channel.Run({.label = rank == 3 ? "odd" : "even"}),
                AllOf(FailsWith("rank 2: even"), FailsWith("rank 3: odd")));
  });
}

TEST(Subgroup, BadSplitsAreRefusedOnAllRanks) {
  RunMesh({0, 0, 1}, 0, [](Group& group, Connection&, int rank) {
    EXPECT_THAT(group.split({0, 0, rank / 2}, kShards), FailsWith("subgroups of rank 2 differ"));
    EXPECT_THAT(group.split({0, 0}, kShards), FailsWith("2 colors for 3 ranks"));
    EXPECT_OK(group.split({0, 0, 0}, kShards));
  });
  RunOnHosts({0, 0, 0}, [](const std::shared_ptr<Connection>& connection, int) {
    HostChannels channels = *OpenHostChannels(connection);
    EXPECT_THAT(NarrowToPart(connection, 2, channels), FailsWith("3 ranks cannot have parts of 2"));
  });
}

TEST(Subgroup, SubgroupsOfOneHostAllocateIndependently) {
  RunMesh({0, 0, 0, 0, 1, 2}, 0, [](Group& group, Connection&, int rank) {
    const Subgroup shards = *group.split({0, 1, 0, 1, 2, 2}, kShards);
    EXPECT_EQ(group.shared_memory, nullptr);
    ASSERT_EQ(shards.shared_memory == nullptr, rank >= 4);
    for (int turn = 0; rank < 4 && turn <= rank % 2; ++turn) {
      const int64_t bytes = rank % 2 == turn ? 64 : 3 << 20;
      const Buffer memory = *shards.shared_memory->Allocate(bytes, "a test");
      char* end = memory.data() + bytes - 2;
      EXPECT_EQ(end[rank / 2], 0);
      end[rank / 2] = static_cast<char>('a' + rank);
      EXPECT_OK(RunOn(*shards.gather, {.label = "a test"}));
      EXPECT_EQ(std::string(end, 2), rank % 2 == 0 ? "ac" : "bd");
    }
  });
}

TEST(Subgroup, OnlyReplicasUseTheNetworkAndSendEachElementOnce) {
  RunMesh({0, 0, 1, 1}, 0, [](Group& group, Connection& connection, int rank) {
    const Subgroup shards = *group.split({0, 0, 1, 1}, kShards);
    const Subgroup replicas = *group.split({0, 1, 0, 1}, kReplicas);
    const FakeTraffic before = TrafficOf(*connection.network());
    std::vector<float> values(100'000);
    // The other host does not take part.
    if (rank < 2) {
      EXPECT_OK(RunOn(*shards.reduce, SumOf(values)));
    }
    EXPECT_EQ(TrafficOf(*connection.network()).pieces, before.pieces);
    EXPECT_OK(RunOn(*replicas.reduce, SumOf(values)));
    const FakeTraffic after = TrafficOf(*connection.network());
    EXPECT_EQ(after.sent_bytes - before.sent_bytes, 400'000 + 24);  // With the digest.
    EXPECT_EQ(after.peers, 1);
  });
}

// Rank 0 has the first deadline. It waits for rank 1, which waits for rank 3.
TEST(Subgroup, RankThatHoldsUpOthersIndirectlyIsNamed) {
  RunMesh({0, 0, 0, 0}, 0, [](Group& group, Connection&, int rank) {
    const Subgroup shards = *group.split({0, 0, 1, 1}, kShards);
    const Subgroup replicas = *group.split({0, 1, 0, 1}, kReplicas);
    if (rank == 3) return;
    EXPECT_THAT(RunOn(rank == 1 ? *replicas.reduce : *shards.gather,
                      {.label = "a test", .timeout_s = rank == 0 ? 1.0 : 60.0}),
                AllOf(FailsWith("rank 0 waited 1 s"), FailsWith("3 did not arrive"),
                      Not(FailsWith("rank 1"))));
  });
}

}  // namespace
}  // namespace shardline
