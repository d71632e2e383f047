#ifndef SHARDLINE_COMM_GLOO_DIALER_H_
#define SHARDLINE_COMM_GLOO_DIALER_H_

#include <netinet/in.h>

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "comm/collective/lane.h"
#include "comm/gloo/private_sockets.h"
#include "core/base/file_descriptor.h"

namespace shardline {

// Makes a lane's TCP connection between two ranks when either first asks for it. Its thread answers
// whatever the rank is doing, so a rank that has exited is told from one that is late. Thread-safe.
//
// 1. The caller connects to the other rank's listener, and sends that listener's key and its rank.
// 2. The other rank answers with a byte, and both hand the socket on.
// 3. If two ranks call each other at once, the lower one's call counts. The higher one answers it
//    and drops its own. The lower one leaves that one open, since closing it would mean an exit.
class Dialer {
 public:
  struct Listener {
    sockaddr_in6 place;  // Or a sockaddr_in.
    uint64_t key;        // Random, because another program may get the port of a rank that is gone.
  };
  using Address = std::array<Listener, kLanes>;

  enum class State : uint8_t { kIdle, kCalling, kConnected, kGone, kBlocked };
  struct Link {
    State state = State::kIdle;
    absl::Status error;  // Why a call has ended in kGone or kBlocked.
  };

  // Takes a new connection, on the dialer's thread. Returns false if it has broken already.
  using Adopt = std::function<bool(Lane lane, int rank, SocketPtr socket)>;

  Dialer(int rank, Adopt adopt);
  ~Dialer();

  // Listens at the IP address of `place`, once for each lane that is used.
  absl::Status Listen(Lane lane, const sockaddr_storage& place);
  Address address() const;
  // Of all ranks. Until then, this rank only answers.
  void SetAddresses(std::vector<Address> addresses);

  // Calls `rank` if the link is idle, and waits up to `patience` for an outcome.
  Link Call(Lane lane, int rank, absl::Duration patience = absl::ZeroDuration());
  Link link(Lane lane, int rank) const;

  // Ends all calls and refuses further ones. Nothing is adopted afterwards.
  void Close();

 private:
  using LinkKey = std::pair<Lane, int>;
  struct Attempt;

  void Run();
  void Wake() const;
  void Dial(LinkKey key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Accept(Lane lane) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These return whether the attempt goes on.
  bool ContinueCall(Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool ContinueAnswer(Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void HandOn(Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailCall(LinkKey key, int error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int rank_;
  const Adopt adopt_;
  const FileDescriptor bell_;
  mutable absl::Mutex mutex_;
  Address own_ ABSL_GUARDED_BY(mutex_) = {};
  std::vector<Address> addresses_ ABSL_GUARDED_BY(mutex_);
  std::array<SocketPtr, kLanes> listeners_ ABSL_GUARDED_BY(mutex_);
  std::map<LinkKey, Link> links_ ABSL_GUARDED_BY(mutex_);
  std::vector<LinkKey> wanted_ ABSL_GUARDED_BY(mutex_);
  std::list<Attempt> attempts_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_GLOO_DIALER_H_
