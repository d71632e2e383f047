#include "comm/hosts/mailbox.h"

#include <limits>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/notification.h"
#include "comm/testing/test_hosts.h"
#include "core/base/test_matchers.h"

namespace shardline {
namespace {

using ::testing::AllOf;

constexpr Scalar kBytes = Scalar::kUint8;

Buffer BufferOf(std::string text) {
  const auto owner = std::make_shared<std::string>(std::move(text));
  return {owner->data(), std::ssize(*owner), owner};
}

std::string TextOf(const Buffer& buffer) {
  return {buffer.data(), static_cast<size_t>(buffer.size())};
}

// Longer than a ring if `tag` is odd.
std::string Payload(int from, int tag) {
  std::string text(tag % 2 == 1 ? 700'001 : tag * 3, 0);
  for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>(i % 251 + from + tag);
  return text;
}

absl::Status Await(Mailbox& mailbox, const absl::StatusOr<Mailbox::MessagePtr>& message) {
  if (!message.ok()) return message.status();
  return mailbox.Await(**message, std::numeric_limits<double>::infinity()).status();
}

class MailboxTest : public testing::TestWithParam<Hosts> {
 protected:
  static void Run(const std::function<void(Connection&, Mailbox&, int)>& body) {
    RunOnHosts(GetParam(), [&](const std::shared_ptr<Connection>& connection, int rank) {
      body(*connection, **Mailbox::Open(connection), rank);
    });
  }
  static int size() { return static_cast<int>(GetParam().size()); }
};

TEST_P(MailboxTest, TagsMayBeReceivedInAnyOrder) {
  Run([](Connection& /*connection*/, Mailbox& mailbox, int rank) {
    const int previous = (rank + size() - 1) % size();
    std::vector<Mailbox::MessagePtr> sends;
    for (const int tag : {0, 1, 2, 3}) {
      sends.push_back(
          *mailbox.Send((rank + 1) % size(), tag, kBytes, BufferOf(Payload(rank, tag))));
    }
    for (const int tag : {3, 0, 2, 1}) {
      const Buffer buffer = BufferOf(std::string(Payload(previous, tag).size(), 0));
      ASSERT_OK(Await(mailbox, mailbox.Receive(previous, tag, kBytes, buffer)));
      EXPECT_TRUE(TextOf(buffer) == Payload(previous, tag)) << tag;
    }
    for (const Mailbox::MessagePtr& send : sends) EXPECT_OK(Await(mailbox, send));
  });
}

TEST_P(MailboxTest, AnyRankServesUntilAllHaveLeft) {
  Run([](Connection& /*connection*/, Mailbox& mailbox, int rank) {
    if (rank != 0) {
      EXPECT_OK(Await(mailbox, mailbox.Send(0, 2, kBytes, BufferOf(Payload(rank, 2)))));
      return;
    }
    const Buffer buffer = BufferOf(Payload(0, 2));
    std::set<int> senders;
    for (int i = 1; i < size(); ++i) {
      const auto receive = mailbox.Receive(Mailbox::kAnyRank, 2, kBytes, buffer);
      ASSERT_OK(Await(mailbox, receive));
      EXPECT_EQ(TextOf(buffer), Payload((*receive)->rank(), 2));
      senders.insert((*receive)->rank());
    }
    EXPECT_EQ(std::ssize(senders), size() - 1);
    EXPECT_THAT(Await(mailbox, mailbox.Receive(Mailbox::kAnyRank, 2, kBytes, buffer)),
                FailsWith("exited"));
  });
}

TEST_P(MailboxTest, AReceiveThatDoesNotFitFails) {
  Run([](Connection& /*connection*/, Mailbox& mailbox, int rank) {
    if (rank == 1) Await(mailbox, mailbox.Send(0, 5, kBytes, BufferOf("abc"))).IgnoreError();
    if (rank != 0) return;
    EXPECT_THAT(mailbox.Send(0, 5, kBytes, BufferOf("")), FailsWith("0 is not one"));
    const Buffer buffer = BufferOf("..");
    EXPECT_THAT(Await(mailbox, mailbox.Receive(1, 5, kBytes, buffer)),
                AllOf(FailsWith("rank 1: send of 3 uint8 to rank 0 with tag 5"),
                      FailsWith("rank 0: receive of 2 uint8 from rank 1")));
    EXPECT_EQ(TextOf(buffer), "..");
  });
}

TEST_P(MailboxTest, ALimitEndsOneWaitAndTheDeadlineTheConnection) {
  absl::Notification ended;
  Run([&](Connection& connection, Mailbox& mailbox, int rank) {
    if (rank != 0) return ended.WaitForNotification();
    const auto receive = mailbox.Receive(1, 0, kBytes, BufferOf("."));
    EXPECT_EQ(mailbox.Await(**receive, 0.01), absl::StatusOr<bool>(false));
    EXPECT_OK(connection.status());
    connection.set_timeout_s(0.1);
    EXPECT_THAT(Await(mailbox, receive), FailsWith("rank 1 did not arrive"));
    ended.Notify();
  });
}

INSTANTIATE_TEST_SUITE_P(All, MailboxTest, HostLayouts(), NameOfHosts);

}  // namespace
}  // namespace shardline
