#include "comm/hosts/mailbox.h"

#include <algorithm>
#include <deque>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "comm/collective/route.h"
#include "comm/health/deadline.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"

namespace shardline {
namespace {

constexpr absl::Duration kFlushTime = absl::Seconds(2);

absl::Status Closed() { return absl::CancelledError("the connection has been closed"); }

Piece PieceOf(const Buffer& buffer) { return {buffer.data(), static_cast<size_t>(buffer.size())}; }

}  // namespace

struct Mailbox::Header {
  int64_t tag;
  int64_t bytes;
  int64_t scalar;

  Piece piece() { return {reinterpret_cast<char*>(this), sizeof(Header)}; }
};

struct Mailbox::Unexpected {
  int rank;
  Header header;
  Buffer contents;
};

struct Mailbox::Peer {
  std::deque<MessagePtr> sends;  // The first is under way.
  bool gone = false;             // And all its messages have been read.
  std::thread writer;
  std::thread reader;
};

absl::StatusOr<std::unique_ptr<Mailbox>> Mailbox::Open(std::shared_ptr<Connection> connection) {
  SHARDLINE_ASSIGN_OR_RETURN(Pipes pipes, Pipes::Open(*connection));
  return std::unique_ptr<Mailbox>(new Mailbox(std::move(connection), std::move(pipes)));
}

Mailbox::Mailbox(std::shared_ptr<Connection> connection, Pipes pipes)
    : connection_(std::move(connection)),
      pipes_(std::move(pipes)),
      peers_(connection_->topology().size()) {}

Mailbox::~Mailbox() { Close(); }

absl::StatusOr<Mailbox::MessagePtr> Mailbox::NewMessage(bool sends, int rank, int64_t tag,
                                                        Scalar scalar, Buffer buffer) {
  const Topology& topology = connection_->topology();
  const bool any = !sends && rank == kAnyRank;
  if (any ? topology.size() == 1 : rank < 0 || rank >= topology.size() || rank == topology.rank()) {
    return absl::InvalidArgumentError(
        absl::StrCat("a message needs another of the group's ", topology.size(), " ranks",
                     any ? "" : absl::StrCat(", and ", rank, " is not one")));
  }
  if (!connection_->status().ok()) return connection_->Fail(connection_->status());
  auto message = std::make_shared<Message>();
  message->rank_ = rank;
  message->tag_ = tag;
  message->scalar_ = scalar;
  message->description_ = absl::StrCat(
      sends ? "send of " : "receive of ", DescribeElements(buffer.size(), scalar),
      sends ? " to " : " from ", any ? "any rank" : absl::StrCat("rank ", topology.job_rank(rank)),
      " with tag ", tag);
  message->buffer_ = std::move(buffer);
  const absl::MutexLock lock(&mutex_);
  message->number_ = connection_->journal().Begin(kSideLane, message->description_);
  return message;
}

absl::StatusOr<Mailbox::MessagePtr> Mailbox::Send(int rank, int64_t tag, Scalar scalar,
                                                  Buffer buffer) {
  SHARDLINE_ASSIGN_OR_RETURN(MessagePtr send,
                             NewMessage(true, rank, tag, scalar, std::move(buffer)));
  const absl::MutexLock lock(&mutex_);
  if (closed_) return Closed();
  Peer& peer = peers_[rank];
  peer.sends.push_back(send);
  if (!peer.writer.joinable()) peer.writer = std::thread([this, rank] { Write(rank); });
  Listen(rank);  // Or two ranks that both send first would wait for each other.
  return send;
}

absl::StatusOr<Mailbox::MessagePtr> Mailbox::Receive(int rank, int64_t tag, Scalar scalar,
                                                     Buffer buffer) {
  SHARDLINE_ASSIGN_OR_RETURN(MessagePtr receive,
                             NewMessage(false, rank, tag, scalar, std::move(buffer)));
  std::list<Unexpected> found;
  {
    const absl::MutexLock lock(&mutex_);
    if (closed_) return Closed();
    const auto arrival = std::ranges::find_if(unexpected_, [&](const Unexpected& arrival) {
      return arrival.header.tag == tag && (rank == kAnyRank || rank == arrival.rank);
    });
    if (arrival != unexpected_.end()) {
      found.splice(found.end(), unexpected_, arrival);
    } else if (!IsUnmatchable(*receive)) {
      receives_.push_back(receive);
      for (int peer = 0; peer < std::ssize(peers_); ++peer) {
        if (peer == rank || (rank == kAnyRank && peer != connection_->topology().rank()))
          Listen(peer);
      }
      return receive;
    }
  }
  if (found.empty()) {
    FailMessage(*receive, rank);
  } else {
    Deliver(found.front(), *receive);
  }
  return receive;
}

absl::StatusOr<bool> Mailbox::Await(const Message& message, double limit_s) {
  const Wait wait = {kSideLane, message.description_, connection_->timeout_s()};
  const absl::Time limit = absl::Now() + absl::Seconds(limit_s);
  const auto nap = [&] { return std::min(WaitHook::kNap, limit - absl::Now()); };
  for (Deadline deadline(connection_->journal(), wait.timeout_s);
       !message.done_.WaitForNotificationWithTimeout(nap());) {
    if (deadline.HasPassed()) return connection_->Fail(Timeout(message.rank_, wait));
    if (!connection_->status().ok()) return connection_->Fail(connection_->status());
    if (absl::Now() >= limit) return false;
  }
  if (absl::IsUnavailable(message.status_)) return connection_->Fail(message.status_);
  SHARDLINE_RETURN_IF_ERROR(message.status_);
  return true;
}

absl::Status Mailbox::Timeout(int rank, const Wait& wait) {
  const Topology& topology = connection_->topology();
  const Journal& journal = connection_->journal();
  const ControlBlock& control_block = connection_->control_block();
  std::vector<int> absent;
  if (rank != kAnyRank) absent.push_back(rank);
  if (rank != kAnyRank && topology.hosts() == 1 && journal.IsWaiting(rank)) {
    for (int peer = 0; peer < topology.size(); ++peer) {  // Those that may be holding it up.
      if (!journal.IsWaiting(peer) && !control_block.IsGone(peer)) absent.push_back(peer);
    }
  }
  Failure failure = control_block.FailureOfWait(Failure::MESSAGE_TIMEOUT, wait, absent);
  const absl::MutexLock lock(&mutex_);
  for (int peer = 0; rank == kAnyRank && peer < topology.size(); ++peer) {
    if (peers_[peer].gone) failure.add_exited(topology.job_rank(peer));
  }
  return ToStatus(failure);
}

void Mailbox::Finish(Message& message, const absl::Status& status) {
  message.buffer_ = {};  // Its owner may take locks of its own.
  message.status_ = status;
  const absl::MutexLock lock(&mutex_);
  connection_->journal().End(kSideLane, message.number_, !status.ok());
  message.done_.Notify();
}

void Mailbox::FailMessage(Message& message, int rank) {
  if (connection_->closed()) return Finish(message, Closed());
  // It stays unfinished until the failure is explained, or this rank would seem to be the idle one.
  if (const absl::Status status = connection_->status(); !status.ok()) {
    return Finish(message, connection_->Fail(status));
  }
  const Topology& topology = connection_->topology();
  if (rank == kAnyRank) rank = topology.rank() == 0 ? 1 : 0;  // All the others are gone.
  // The connection fails only if someone waits for it.
  const Wait wait = {kSideLane, message.description_, 0};
  Finish(message, connection_->LossOf(rank, wait));
}

void Mailbox::Write(int rank) {
  const auto due = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closed_ || !peers_[rank].sends.empty();
  };
  while (true) {
    MessagePtr send;
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(&due));
      if (peers_[rank].sends.empty()) return;
      send = peers_[rank].sends.front();
    }
    Header header = {send->tag_, send->buffer_.size(), static_cast<int64_t>(send->scalar_)};
    if (pipes_.Write(rank, header.piece(), /*expected=*/false) &&
        pipes_.Write(rank, PieceOf(send->buffer_), /*expected=*/true)) {
      Finish(*send, absl::OkStatus());
    } else {
      FailMessage(*send, rank);
    }
    const absl::MutexLock lock(&mutex_);
    peers_[rank].sends.pop_front();
  }
}

void Mailbox::Listen(int rank) {
  if (!peers_[rank].reader.joinable())
    peers_[rank].reader = std::thread([this, rank] { Read(rank); });
}

void Mailbox::Read(int rank) {
  const auto due = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const auto wants = [&](const MessagePtr& m) {
      return m->rank_ == rank || m->rank_ == kAnyRank;
    };
    return closed_ || !peers_[rank].sends.empty() || std::ranges::any_of(receives_, wants);
  };
  do {
    const absl::MutexLock lock(&mutex_, absl::Condition(&due));
    if (closed_) break;
  } while (ReadOne(rank));

  std::vector<MessagePtr> unmatchable;
  {
    const absl::MutexLock lock(&mutex_);
    peers_[rank].gone = true;
    receives_.remove_if([&](const MessagePtr& receive) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      if (IsUnmatchable(*receive)) unmatchable.push_back(receive);
      return IsUnmatchable(*receive);
    });
  }
  for (const MessagePtr& receive : unmatchable) FailMessage(*receive, rank);
}

// Returns false if no more can be read.
bool Mailbox::ReadOne(int rank) {
  Unexpected arrival = {.rank = rank};
  if (!pipes_.Read(rank, arrival.header.piece(), /*expected=*/false)) return false;
  MessagePtr receive;
  {
    const absl::MutexLock lock(&mutex_);
    receive = TakeReceive(rank, arrival.header.tag);
  }
  if (receive != nullptr) {
    if (!Fits(*receive, rank, arrival.header)) return false;
    const bool whole = pipes_.Read(rank, PieceOf(receive->buffer_), /*expected=*/true);
    whole ? Finish(*receive, absl::OkStatus()) : FailMessage(*receive, rank);
    return whole;
  }
  absl::StatusOr<Buffer> contents = HostAllocator().Allocate(arrival.header.bytes, "a message");
  if (!contents.ok()) return connection_->Fail(contents.status()).ok();
  arrival.contents = *std::move(contents);
  if (!pipes_.Read(rank, PieceOf(arrival.contents), /*expected=*/true)) return false;
  {
    const absl::MutexLock lock(&mutex_);
    receive = TakeReceive(rank, arrival.header.tag);  // It may have been posted meanwhile.
    if (receive == nullptr) unexpected_.push_back(arrival);
  }
  if (receive != nullptr) Deliver(arrival, *receive);
  return true;
}

Mailbox::MessagePtr Mailbox::TakeReceive(int rank, int64_t tag) {
  const auto found = std::ranges::find_if(receives_, [&](const MessagePtr& receive) {
    return receive->tag_ == tag && (receive->rank_ == rank || receive->rank_ == kAnyRank);
  });
  if (found == receives_.end()) return nullptr;
  MessagePtr receive = std::move(*found);
  receives_.erase(found);
  return receive;
}

bool Mailbox::IsUnmatchable(const Message& receive) const {
  if (receive.rank_ != kAnyRank) return peers_[receive.rank_].gone;
  return std::ranges::count_if(peers_, &Peer::gone) == std::ssize(peers_) - 1;
}

// Gives the receive its sender, and finishes it if it does not fit.
bool Mailbox::Fits(Message& receive, int rank, const Header& header) {
  receive.rank_ = rank;
  const auto scalar = static_cast<Scalar>(header.scalar);
  if (header.bytes == receive.buffer_.size() && scalar == receive.scalar_) return true;
  const Topology& topology = connection_->topology();
  const int own = topology.job_rank(topology.rank());
  Failure mismatch = MakeFailure(Failure::MISMATCH);
  *mismatch.add_ranks() = StateOf(topology.job_rank(rank),
                                  absl::StrCat("send of ", DescribeElements(header.bytes, scalar),
                                               " to rank ", own, " with tag ", header.tag));
  *mismatch.add_ranks() = StateOf(own, receive.description_);
  Finish(receive, connection_->Fail(ToStatus(mismatch)));
  return false;
}

void Mailbox::Deliver(const Unexpected& arrival, Message& receive) {
  if (!Fits(receive, arrival.rank, arrival.header)) return;
  Copy(PieceOf(arrival.contents), PieceOf(receive.buffer_));
  Finish(receive, absl::OkStatus());
}

void Mailbox::Close() {
  std::vector<std::thread> threads;
  {
    const auto flushed = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return std::ranges::all_of(peers_, [](const Peer& peer) { return peer.sends.empty(); });
    };
    const absl::MutexLock lock(&mutex_);
    if (connection_->status().ok()) mutex_.AwaitWithTimeout(absl::Condition(&flushed), kFlushTime);
  }
  connection_->Close();
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
    for (Peer& peer : peers_) {
      for (std::thread* thread : {&peer.writer, &peer.reader}) {
        if (thread->joinable()) threads.push_back(std::move(*thread));
      }
    }
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace shardline
