#ifndef SHARDLINE_COMM_HOSTS_MAILBOX_H_
#define SHARDLINE_COMM_HOSTS_MAILBOX_H_

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "comm/hosts/pipes.h"
#include "comm/shm/connection.h"
#include "core/device/buffer.h"

namespace shardline {

// Messages from one rank to another, which travel while the caller goes on. Those with the same
// sender and tag arrive in order, and fill the receives that fit them in the order of posting.
// Thread-safe.
//
// Each pair of ranks has a pipe each way, and each end of a pipe has a thread:
// 1. The writer takes the sends to its rank in order, and writes each one's header and data.
// 2. The reader reads only while a receive could match its rank, or a send to that rank is under
//    way. The first holds back a sender that is far ahead. The second lets two ranks both send
//    first.
// 3. If a posted receive matches a header, the data goes straight into its buffer. Otherwise it is
//    kept as an *unexpected message*, which a later receive takes.
// 4. When a pipe ends, the receives that nothing can match any more fail. The connection fails only
//    when someone waits for one of them.
class Mailbox {
 public:
  static constexpr int kAnyRank = -1;

  // A send or a receive.
  class Message {
   public:
    // Whether it has ended, well or not. Await tells which.
    bool done() const { return done_.HasBeenNotified(); }
    // The other rank. For a receive from any rank, it is known once that is done.
    int rank() const { return rank_; }

   private:
    friend class Mailbox;

    std::atomic<int> rank_;
    int64_t tag_;
    Scalar scalar_;
    Buffer buffer_;
    std::string description_;
    int64_t number_;  // In the journal.
    absl::Notification done_;
    absl::Status status_;
  };
  using MessagePtr = std::shared_ptr<Message>;

  // Every member of a host must open it, and a connection can have only one.
  static absl::StatusOr<std::unique_ptr<Mailbox>> Open(std::shared_ptr<Connection> connection);
  ~Mailbox();

  // These do not wait. `rank` is another rank of the group, or for a receive also kAnyRank.
  // The mailbox keeps `buffer` until the message is done. A receive must have the size and the
  // type of the message that it gets, or the connection fails.
  absl::StatusOr<MessagePtr> Send(int rank, int64_t tag, Scalar scalar, Buffer buffer);
  absl::StatusOr<MessagePtr> Receive(int rank, int64_t tag, Scalar scalar, Buffer buffer);

  // Returns whether the message was done within `limit_s`. If the connection's timeout passes
  // first, or the other rank is gone, the connection fails. Until someone waits, neither matters.
  absl::StatusOr<bool> Await(const Message& message, double limit_s);

  // Gives sends a moment to leave, closes the connection, and fails what is left.
  void Close();

 private:
  struct Header;
  struct Unexpected;
  struct Peer;

  Mailbox(std::shared_ptr<Connection> connection, Pipes pipes);
  absl::StatusOr<MessagePtr> NewMessage(bool sends, int rank, int64_t tag, Scalar scalar,
                                        Buffer buffer);
  void Finish(Message& message, const absl::Status& status) ABSL_LOCKS_EXCLUDED(mutex_);
  void FailMessage(Message& message, int rank) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status Timeout(int rank, const Wait& wait) ABSL_LOCKS_EXCLUDED(mutex_);

  // The threads, of which a rank gets one each way when it is first needed.
  void Write(int rank);
  void Read(int rank);
  void Listen(int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool ReadOne(int rank);

  MessagePtr TakeReceive(int rank, int64_t tag) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsUnmatchable(const Message& receive) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool Fits(Message& receive, int rank, const Header& header);
  void Deliver(const Unexpected& arrival, Message& receive);

  const std::shared_ptr<Connection> connection_;
  const Pipes pipes_;
  mutable absl::Mutex mutex_;
  std::vector<Peer> peers_ ABSL_GUARDED_BY(mutex_);
  std::list<MessagePtr> receives_ ABSL_GUARDED_BY(mutex_);  // Those that nothing has matched.
  std::list<Unexpected> unexpected_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_HOSTS_MAILBOX_H_
