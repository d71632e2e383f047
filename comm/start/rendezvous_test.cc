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

using testing::HasSubstr;
using Joined = absl::StatusOr<std::shared_ptr<Connection>>;

struct Office {
  absl::Mutex mutex;
  std::map<std::tuple<int, int, std::string>, std::deque<std::string>> queues;
};

class LocalTransport final : public MessageTransport {
 public:
  LocalTransport(Office& office, int rank) : office_(office), rank_(rank) {}

  absl::Status Send(int to, const std::string& topic, std::string bytes) override {
    const absl::MutexLock lock(&office_.mutex);
    office_.queues[{rank_, to, topic}].push_back(std::move(bytes));
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<std::string>> Receive(int from, const std::string& topic) override {
    const absl::MutexLock lock(&office_.mutex);
    std::deque<std::string>& queue = office_.queues[{from, rank_, topic}];
    if (queue.empty()) return std::nullopt;
    std::string next = queue.front();
    queue.pop_front();
    return next;
  }

 private:
  Office& office_;
  const int rank_;
};

// Each letter is a rank's host, and a space is a rank that never comes.
void RunOn(const std::string& hosts, double timeout_s,
           const std::function<void(int rank, const Joined&)>& body) {
  Office office;
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    if (hosts[rank] == ' ') continue;
    threads.emplace_back([&, rank] {
      ConnectionOptions options;
      options.set_rank(rank);
      options.set_size(static_cast<int>(hosts.size()));
      options.set_timeout_s(timeout_s);
      body(rank, Rendezvous(options, std::make_shared<LocalTransport>(office, rank),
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

TEST(RendezvousTest, ConnectsRanksWithinAndBetweenHosts) {
  for (const std::string hosts : {"aaa", "abc", "aba"}) {
    RunOn(hosts, 60, [&](int rank, const Joined& connection) {
      ASSERT_OK(connection);
      EXPECT_EQ((*connection)->topology().members().size(), std::ranges::count(hosts, hosts[rank]));
      std::vector<float> values(1'000'000, static_cast<float>(rank + 1));
      EXPECT_OK(Sum(*connection, values));
      EXPECT_EQ(std::ranges::count(values, 6), values.size());
    });
  }
}

TEST(RendezvousTest, AllNameTheRankThatNeverCame) {
  RunOn("a b", 1, [](int /*rank*/, const Joined& connection) {
    EXPECT_THAT(connection.status().message(), HasSubstr("rank 1 did not join"));
  });
}

TEST(RendezvousTest, NamesARankThatStallsOnAnotherHost) {
  absl::Notification failed;
  RunOn("ab", 60, [&](int rank, const Joined& connection) {
    ASSERT_OK(connection);
    std::vector<float> values(8);
    if (rank == 0) (*connection)->set_timeout_s(0.3);
    if (rank == 1) failed.WaitForNotification();
    const absl::Status status = Sum(*connection, values);
    if (rank == 0) {
      EXPECT_THAT(status.message(), HasSubstr("nothing came from rank 1"));
      failed.Notify();
    }
  });
}

TEST(RendezvousTest, ARankThatFailsGivesTheOthersItsReason) {
  RunOn("abc", 60, [](int rank, const Joined& connection) {
    ASSERT_OK(connection);
    std::vector<float> values(8);
    const absl::Status status = rank == 2 ? (*connection)->Fail(absl::InternalError("a bad disk"))
                                          : Sum(*connection, values);
    EXPECT_THAT(status.message(), HasSubstr("a bad disk"));
  });
}

}  // namespace
}  // namespace shardline
