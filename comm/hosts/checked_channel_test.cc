#include "comm/hosts/checked_channel.h"

#include <numeric>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "comm/testing/fake_network.h"
#include "comm/testing/test_hosts.h"
#include "core/base/test_matchers.h"
#include "core/base/wait_hook.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;
using Ints = std::vector<int32_t>;
using ::testing::AllOf;
using ::testing::Each;

Piece PieceOf(Ints& values) { return {reinterpret_cast<char*>(values.data()), values.size() * 4}; }

// What `from` sends to `to`.
Ints Values(int from, int to, int count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 1'000'000 * from + 100'000 * to);
  return values;
}

Ints Sum(int ranks, int to, int count) {
  Ints sum(count);
  for (int from = 0; from < ranks; ++from) {
    const Ints values = Values(from, to, count);
    for (int i = 0; i < count; ++i) sum[i] += values[i];
  }
  return sum;
}

// One rank's side of a collective whose pieces have `counts[from][to]` elements.
void Check(Channel& channel, Kind kind, int root, const std::vector<Ints>& counts) {
  const int rank = channel.rank();
  const int size = channel.size();
  Collective call = {.kind = kind, .scalar = Scalar::kInt32};
  if (call.has_root()) call.root = root;
  const bool gathers = kind == Kind::kAllGather || kind == Kind::kGather;
  const bool scatters = kind == Kind::kReduceScatter || kind == Kind::kScatter;
  const auto count = [&](int from, int to) {
    if (kind == Kind::kAllToAll) return counts[from][to];
    return gathers ? counts[from][0] : counts[0][scatters ? to : 0];
  };
  const auto sent = [&](int from, int to) {
    return Values(from, scatters || kind == Kind::kAllToAll ? to : 0, count(from, to));
  };
  std::vector<Ints> sends(size);
  std::vector<Ints> receives(size);
  for (int peer = 0; peer < size; ++peer) {
    sends[peer] = sent(rank, peer);
    receives[peer].assign(count(peer, rank), -1);
    if (scatters || kind == Kind::kAllToAll) call.sends.push_back(PieceOf(sends[peer]));
    if (gathers || kind == Kind::kAllToAll) call.receives.push_back(PieceOf(receives[peer]));
  }
  Ints& own = call.receives.empty() && !scatters ? sends[rank] : receives[rank];
  call.send = sends[rank].data();
  call.receive = own.data();
  call.bytes = 4 * std::ssize(own);
  ASSERT_OK(channel.Run(call));

  SCOPED_TRACE(Describe(call));
  if (kind == Kind::kReduce && rank != root) {
    EXPECT_EQ(own, sent(rank, rank));
  } else if (call.reduces()) {
    EXPECT_EQ(own, Sum(size, scatters ? rank : 0, count(rank, rank)));
  } else if (call.receives.empty()) {
    EXPECT_EQ(own, sent(root, rank));
  } else if (kind != Kind::kGather || rank == root) {
    for (int peer = 0; peer < size; ++peer) EXPECT_EQ(receives[peer], sent(peer, rank));
  }
}

class ChannelTest : public testing::TestWithParam<Hosts> {
 protected:
  static void Run(const std::function<void(Connection&, Channel&, int)>& body) {
    RunOnHosts(GetParam(), [&](const std::shared_ptr<Connection>& connection, int rank) {
      body(*connection, **OpenChannel(connection, kControlLane), rank);
    });
  }
  static int last() { return static_cast<int>(GetParam().size()) - 1; }
};

TEST_P(ChannelTest, MovesUnevenPiecesOfEveryKind) {
  Run([](Connection& /*connection*/, Channel& channel, int /*rank*/) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same on all ranks.
    for (const int limit : {1, 3, 700, 3000}) {
      for (int kind = 1; kind <= static_cast<int>(Kind::kScatter); ++kind) {
        std::vector<Ints> counts(channel.size(), Ints(channel.size()));
        for (Ints& row : counts) {
          for (int& count : row) count = static_cast<int>(random() % limit);
        }
        Check(channel, static_cast<Kind>(kind), static_cast<int>(random() % channel.size()),
              counts);
      }
    }
    Check(channel, Kind::kAllReduce, 0, {Ints{40'001}});
  });
}

TEST_P(ChannelTest, SplitsThatDoNotFitAreListedAndChangeNothing) {
  Run([](Connection& /*connection*/, Channel& channel, int rank) {
    std::vector<Ints> sends(channel.size(), Ints(2, 1));
    std::vector<Ints> receives(channel.size(), Ints(2, -1));
    if (rank == last()) receives[0].push_back(-1);
    Collective call = {.kind = Kind::kAllToAll, .bytes = 8, .scalar = Scalar::kInt32};
    for (Ints& values : sends) call.sends.push_back(PieceOf(values));
    for (Ints& values : receives) call.receives.push_back(PieceOf(values));
    const auto table =
        AllOf(FailsWith("as their call 1:"), FailsWith(": all-to-all of 2 int32\n"),
              FailsWith(absl::StrCat("rank ", last(), ": all-to-all of 2 int32, receiving [3, 2")));
    EXPECT_THAT(channel.Run(call), table);
    EXPECT_THAT(receives, Each(Each(-1)));
    EXPECT_THAT(channel.Run({}), table);
  });
}

TEST_P(ChannelTest, AWrongCallIsRefusedAndNotCounted) {
  Run([](Connection& /*connection*/, Channel& channel, int rank) {
    if (rank == 0) {
      EXPECT_THAT(channel.Run({.kind = Kind::kBroadcast, .root = 9}), FailsWith("the group has"));
      EXPECT_THAT(channel.Run({.kind = Kind::kAllReduce, .op = ReduceOp::kXor}),
                  FailsWith("no such op"));
    }
    EXPECT_OK(channel.Run({}));
  });
}

TEST_P(ChannelTest, ARankThatLeavesIsNamedAndItsJournalStays) {
  Run([](Connection& connection, Channel& channel, int rank) {
    const int rounds = Journal::kEntries + 2;
    for (int i = 1; i <= rounds; ++i) ASSERT_OK(channel.Run({.label = absl::StrCat("round ", i)}));
    if (rank == last()) return;
    EXPECT_THAT(channel.Run({}), FailsWith(absl::StrCat("rank ", last(), " exited")));
    const Topology& topology = connection.topology();
    EXPECT_TRUE(connection.journal().Latest(topology.member(), kControlLane)->failed);
    if (topology.host_of(last()) != topology.host()) return;
    const auto entries = connection.journal().Entries(topology.member_of(last()));
    ASSERT_EQ(entries.size(), Journal::kEntries);
    EXPECT_EQ(entries.front().description, "round 3 (barrier)");
    EXPECT_EQ(entries.back().number, rounds);
  });
}

TEST_P(ChannelTest, AHookCanEndAWait) {
  absl::Notification ended;
  Run([&](Connection& connection, Channel& channel, int rank) {
    if (rank != 0) return ended.WaitForNotification();
    const auto interrupt = [&] { connection.Fail(absl::CancelledError("Ctrl-C")).IgnoreError(); };
    const WaitHook hook(interrupt);
    EXPECT_THAT(channel.Run({}), FailsWith("Ctrl-C"));
    ended.Notify();
  });
}

INSTANTIATE_TEST_SUITE_P(All, ChannelTest, HostLayouts(), NameOfHosts);

// The hosts have three or four ranks, which are not in a row.
TEST(LargeGroup, PeersGrowWithTheHostsAndThoseOfSmallGathersWithTheirLogarithm) {
  constexpr int kHosts = 30;
  constexpr int kDoublings = 5;
  Hosts hosts(100);
  for (int rank = 0; rank < std::ssize(hosts); ++rank) hosts[rank] = rank % kHosts;
  std::mt19937 random(1);
  std::vector<Ints> counts(hosts.size(), Ints(hosts.size()));
  for (Ints& row : counts) {
    for (int& count : row) count = static_cast<int>(random() % 5);
  }
  counts[0][0] = 3;
  RunOnHosts(hosts, [&](const std::shared_ptr<Connection>& connection, int rank) {
    const std::unique_ptr<Channel> channel = *OpenChannel(connection, kControlLane);
    const int leads = rank < kHosts ? 1 : 0;
    Check(*channel, Kind::kAllGather, 0, counts);
    // A send and a receive in each step, for the digests and for the data.
    EXPECT_LE(TrafficOf(*connection->network()).pieces, leads * 4 * kDoublings);
    Check(*channel, Kind::kBroadcast, 77, counts);
    EXPECT_LE(TrafficOf(*connection->network()).peers, leads * 2 * kDoublings);

    for (const Kind kind : {Kind::kAllToAll, Kind::kGather, Kind::kScatter}) {
      Check(*channel, kind, 95, counts);
    }
    EXPECT_OK(channel->Run({}));
    // The first member of a small host is the relay of a large host's fourth as well.
    EXPECT_LE(TrafficOf(*connection->network()).peers, kHosts - 1 + leads * 10);
  });
}

}  // namespace
}  // namespace shardline
