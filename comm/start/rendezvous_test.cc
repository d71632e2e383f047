#include "comm/start/rendezvous.h"

#include <deque>
#include <functional>
#include <map>
#include <numeric>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "comm/hosts/checked_channel.h"
#include "core/base/test_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Joined = absl::StatusOr<Membership>;

struct Queues {
  absl::Mutex mutex;
  std::map<std::tuple<int, int, std::string>, std::deque<std::string>> queues;
};

class LocalTransport final : public MessageTransport {
 public:
  LocalTransport(Queues& shared, int rank) : shared_(shared), rank_(rank) {}

  absl::Status Send(int to, const std::string& topic, std::string bytes) override {
    const absl::MutexLock lock(&shared_.mutex);
    shared_.queues[{rank_, to, topic}].push_back(std::move(bytes));
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<std::string>> Receive(int from, const std::string& topic) override {
    const absl::MutexLock lock(&shared_.mutex);
    std::deque<std::string>& queue = shared_.queues[{from, rank_, topic}];
    if (queue.empty()) return std::nullopt;
    std::string next = queue.front();
    queue.pop_front();
    return next;
  }

 private:
  Queues& shared_;
  const int rank_;
};

// Each letter is a rank's host, and a space is a rank that never comes.
void RunOn(const std::string& hosts, double timeout_s,
           const std::function<void(int rank, const Joined&)>& body) {
  Queues shared;
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    if (hosts[rank] == ' ') continue;
    threads.emplace_back([&, rank] {
      ConnectionOptions options;
      options.set_rank(rank);
      options.set_size(static_cast<int>(hosts.size()));
      options.set_timeout_s(timeout_s);
      body(rank, Rendezvous(options, std::make_shared<LocalTransport>(shared, rank),
                            hosts.substr(rank, 1)));
    });
  }
}

absl::Status Sum(const std::shared_ptr<Connection>& connection, std::vector<float>& values) {
  const auto channel = OpenChannel(connection, kControlLane);
  if (!channel.ok()) return channel.status();
  return (*channel)->Run({.kind = Collective::Kind::kAllReduce,
                          .receive = values.data(),
                          .bytes = 4 * std::ssize(values)});
}

TEST(HostMapTest, TwoContainersOnOneMachineAreTwoHosts) {
  const std::vector<std::string> ids = {OwnHostId("a"), OwnHostId("b|"), OwnHostId("a") + " other",
                                        OwnHostId("a")};
  const HostMap map = MapHosts("job", ids, /*share_memory=*/true);
  EXPECT_THAT(map.hosts, ElementsAre(0, 1, 2, 0));
  EXPECT_THAT(map.machines, ElementsAre(0, 1, 0, 0));
  EXPECT_EQ(map.SegmentName(3), map.SegmentName(0));
  EXPECT_NE(map.SegmentName(2), map.SegmentName(0));
  EXPECT_THAT(MapHosts("job", ids, /*share_memory=*/false).hosts, ElementsAre(0, 1, 2, 3));
}

TEST(RendezvousTest, ConnectsRanksWithinAndBetweenHosts) {
  for (const std::string hosts : {"aaa", "abc", "aba"}) {
    RunOn(hosts, 60, [&](int rank, const Joined& joined) {
      ASSERT_OK(joined);
      EXPECT_EQ(joined->connection->topology().members().size(),
                std::ranges::count(hosts, hosts[rank]));
      EXPECT_EQ(joined->map.machines[rank], hosts.find(hosts[rank]));
      std::vector<float> values(1'000'000, static_cast<float>(rank + 1));
      EXPECT_OK(Sum(joined->connection, values));
      EXPECT_EQ(std::ranges::count(values, 6), values.size());
    });
  }
}

TEST(RendezvousTest, AllNameTheRankThatNeverCame) {
  RunOn("a b", 1, [](int /*rank*/, const Joined& joined) {
    EXPECT_THAT(joined.status().message(), HasSubstr("rank 1 did not join"));
    EXPECT_EQ(joined.status().code(), absl::StatusCode::kDeadlineExceeded);
  });
}

TEST(RendezvousTest, NamesARankThatStallsOnAnotherHost) {
  absl::Notification failed;
  RunOn("ab", 60, [&](int rank, const Joined& joined) {
    ASSERT_OK(joined);
    std::vector<float> values(8);
    if (rank == 0) joined->connection->set_timeout_s(0.3);
    if (rank == 1) failed.WaitForNotification();
    const absl::Status status = Sum(joined->connection, values);
    if (rank == 0) {
      EXPECT_THAT(status.message(), HasSubstr("nothing came from rank 1"));
      failed.Notify();
    }
  });
}

TEST(RendezvousTest, ARankThatFailsGivesTheOthersItsReason) {
  RunOn("abc", 60, [](int rank, const Joined& joined) {
    ASSERT_OK(joined);
    std::vector<float> values(8);
    const absl::Status status = rank == 2
                                    ? joined->connection->Fail(absl::InternalError("a bad disk"))
                                    : Sum(joined->connection, values);
    EXPECT_THAT(status.message(), HasSubstr("a bad disk"));
  });
}

}  // namespace
}  // namespace shardline
