#include "comm/health/failure.h"

#include <set>
#include <string>

#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using Code = absl::StatusCode;

struct Wording {
  const char* failure;
  Code code;
  const char* message;
};

constexpr Wording kWordings[] = {
    {"error: 'the group is closed'", Code::kAborted, "the group is closed"},
    {"code: 13 ranks {rank: 1 error: 'a bad disk'} ranks {rank: 3 error: 'a bad GPU'}",
     Code::kInternal, "on rank 1: a bad disk; on rank 3: a bad GPU"},
    {"kind: EXIT ranks {rank: 1} ranks {rank: 2} waiter {operation: 'barrier'}", Code::kUnavailable,
     "rank 1, 2 exited or closed its connection while rank 0 waited in barrier"},
    {"kind: EXIT ranks {rank: 1} needed_by {rank: 2 operation: 'a gather'}", Code::kUnavailable,
     "rank 1 exited or closed its connection; rank 2 needs it for a gather"},
    {"kind: EXIT ranks {} store_lost: true", Code::kUnavailable,
     "rank 0 exited or closed its connection. The job's store does not answer either, so rank 0, "
     "which hosts it unless a launcher does, has exited or stalled"},
    {"kind: TIMEOUT waiter {rank: 7 operation: 'barrier'} timeout_s: 0.5 ranks {rank: 1} "
     "ranks {rank: 2 location: 'a.py:1' operation: 'send'} ranks {rank: 3} "
     "ranks {rank: 4 location: 'a.py:2' last_seen: true} ranks {rank: 5 operation: 'send'} "
     "exited: 6",
     Code::kDeadlineExceeded,
     "rank 7 waited 0.5 s in barrier: rank 1, 3 did not arrive; rank 2 did not arrive: it is at "
     "a.py:1, and in send; rank 4 did not arrive: it was last seen at a.py:2; rank 5 did not "
     "arrive: it is in send; rank 6 exited or closed its connection"},
    {"kind: TIMEOUT waiter {operation: 'barrier'} timeout_s: 2 unheard: [1, 2]",
     Code::kDeadlineExceeded, "rank 0 waited 2 s in barrier: nothing came from rank 1, 2"},
    {"kind: TIMEOUT waiter {operation: 'barrier'} timeout_s: 2 waiting {operation: 'barrier'} "
     "waiting {rank: 1 operation: 'receive'}",
     Code::kDeadlineExceeded,
     "rank 0 waited 2 s in barrier, and all ranks are waiting:\n  rank 0: barrier\n  rank 1: "
     "receive"},
    {"kind: MESSAGE_TIMEOUT waiter {operation: 'receive'} timeout_s: 2", Code::kDeadlineExceeded,
     "rank 0 waited 2 s in receive: no rank sent it"},
    {"kind: DEVICE_TIMEOUT waiter {operation: 'a round'} timeout_s: 2", Code::kDeadlineExceeded,
     "rank 0 waited 2 s in a round: every rank has launched it, so a GPU or a link has stalled"},
    {"kind: JOIN_TIMEOUT ranks {rank: 1} ranks {rank: 2} timeout_s: 3", Code::kDeadlineExceeded,
     "rank 1, 2 did not join within 3 s"},
    {"kind: JOIN_TIMEOUT ranks {rank: 1} waiter {operation: 'A'} timeout_s: 3 error: 'Call it'",
     Code::kDeadlineExceeded, "rank 1 did not reach A within 3 s. Call it"},
    {"kind: MISMATCH call_number: 12 ranks {operation: 'sum'} ranks {rank: 1 operation: 'max'} "
     "ranks {rank: 2 operation: 'sum'}",
     Code::kAborted,
     "the ranks called different operations, as their call 12:\n  rank 0, 2: sum\n  rank 1: max"},
    {"kind: DEADLOCK ranks {operation: 'sum' location: 'a.py:1'} ranks {rank: 1 operation: 'max'}",
     Code::kAborted,
     "the ranks called different operations, and each waits for the others:\n  rank 0: sum, at "
     "a.py:1\n  rank 1: max"},
    {"kind: INTERRUPT ranks {rank: 1}", Code::kCancelled, "rank 1 was interrupted"},
};

Failure FailureFromText(const char* text) {
  Failure failure;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &failure)) << text;
  return failure;
}

TEST(Failure, EveryKindHasItsCodeAndWords) {
  std::set<int> kinds;
  for (const Wording& wording : kWordings) {
    const Failure failure = FailureFromText(wording.failure);
    const absl::Status status = ToStatus(failure);
    EXPECT_EQ(status.code(), wording.code) << wording.failure;
    EXPECT_EQ(status.message(), wording.message);
    kinds.insert(failure.kind());
  }
  EXPECT_EQ(kinds.size(), Failure::Kind_ARRAYSIZE);
}

TEST(Failure, KeepsAllItsFieldsOnTheWayToAnotherProcess) {
  for (const Wording& wording : kWordings) {
    Failure sent = FailureFromText(wording.failure);
    const absl::Status received = ParseFailure(SerializeFailure(ToStatus(sent)));
    sent.set_code(static_cast<int>(wording.code));
    EXPECT_EQ(FailureOf(received).SerializeAsString(), sent.SerializeAsString()) << wording.failure;
    EXPECT_EQ(received.message(), wording.message);
  }
}

TEST(Failure, AnyOtherStatusArrivesUnchanged) {
  for (const absl::Status& sent : {absl::OkStatus(), absl::CancelledError(""),
                                   absl::ResourceExhaustedError("'/\xff' is full")}) {
    EXPECT_EQ(ParseFailure(SerializeFailure(sent)), sent);
  }
  const absl::Status named = OnRank(2, absl::NotFoundError("no file"));
  EXPECT_TRUE(absl::IsNotFound(named));
  EXPECT_EQ(named.message(), "on rank 2: no file");
}

TEST(Failure, OneThatDoesNotFitKeepsItsCodeAndFirstWords) {
  Failure failure = MakeFailure(Failure::EXIT, 1);
  *failure.mutable_waiter() = StateOf(0, std::string(1000, 'x'));
  const std::string bytes = SerializeFailure(ToStatus(failure), 100);
  EXPECT_LE(bytes.size(), 100);
  EXPECT_TRUE(absl::IsUnavailable(ParseFailure(bytes)));
  EXPECT_TRUE(ParseFailure(bytes).message().starts_with("rank 1 exited"));
}

TEST(Failure, DamagedBytesAreAnError) { EXPECT_TRUE(absl::IsDataLoss(ParseFailure("\xff"))); }

}  // namespace
}  // namespace shardline
