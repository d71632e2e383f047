#include "comm/gloo/dialer.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "core/base/wait_hook.h"
#include "gloo/transport/tcp/address.h"

namespace shardline {
namespace {

struct Greeting {
  uint64_t key;
  int64_t rank;
};

const sockaddr* AsSockaddr(const sockaddr_in6& place) {
  return reinterpret_cast<const sockaddr*>(&place);
}

absl::StatusOr<SocketPtr> OpenFor(const sockaddr_in6& place) {
  return OpenPrivateSocket(
      [&](int flags) { return socket(place.sin6_family, SOCK_STREAM | flags, 0); });
}

}  // namespace

// A socket that has not been handed on yet.
struct Dialer::Attempt {
  SocketPtr socket;
  LinkKey key;  // The rank is unknown until a caller's greeting has come.
  bool calls = false;
  size_t greeted = 0;  // How much of the greeting has been sent or received.
  Greeting greeting = {};
};

Dialer::Dialer(int rank, Adopt adopt)
    : rank_(rank),
      adopt_(std::move(adopt)),
      bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      thread_([this] { Run(); }) {}

Dialer::~Dialer() {
  Close();
  thread_.join();
}

absl::Status Dialer::Listen(Lane lane, const sockaddr_storage& place) {
  if (!bell_) return absl::UnavailableError("cannot open a file. Raise `ulimit -n`");
  Listener own = {.key = uint64_t{std::random_device()()} << 32 | std::random_device()()};
  std::memcpy(&own.place, &place,
              place.ss_family == AF_INET ? sizeof(sockaddr_in) : sizeof(own.place));
  SHARDLINE_ASSIGN_OR_RETURN(SocketPtr listener, OpenFor(own.place));
  socklen_t size = sizeof(own.place);
  if (bind(listener->fd(), AsSockaddr(own.place), size) != 0 ||
      listen(listener->fd(), /*as many as the system allows*/ -1) != 0 ||
      getsockname(listener->fd(), reinterpret_cast<sockaddr*>(&own.place), &size) != 0) {
    return absl::UnavailableError(absl::ErrnoToStatus(errno, "cannot listen").message());
  }
  const absl::MutexLock lock(&mutex_);
  if (closed_) return absl::CancelledError("the connection has been closed");
  own_[lane] = own;
  listeners_[lane] = std::move(listener);
  Wake();
  return absl::OkStatus();
}

Dialer::Address Dialer::address() const {
  const absl::MutexLock lock(&mutex_);
  return own_;
}

void Dialer::SetAddresses(std::vector<Address> addresses) {
  const absl::MutexLock lock(&mutex_);
  addresses_ = std::move(addresses);
}

Dialer::Link Dialer::Call(Lane lane, int rank, absl::Duration patience) {
  const absl::MutexLock lock(&mutex_);
  Link& link = links_[{lane, rank}];
  if (link.state == State::kIdle && !addresses_.empty() && !closed_) {
    link.state = State::kCalling;
    wanted_.emplace_back(lane, rank);
    Wake();
  }
  const auto open = [&] { return link.state == State::kIdle || link.state == State::kCalling; };
  const auto ended = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !open(); };
  if (patience > absl::ZeroDuration()) mutex_.AwaitWithTimeout(absl::Condition(&ended), patience);
  return closed_ && open() ? Link{State::kGone} : link;
}

Dialer::Link Dialer::link(Lane lane, int rank) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = links_.find({lane, rank});
  return found == links_.end() ? Link() : found->second;
}

void Dialer::Close() {
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
  Wake();
}

void Dialer::Wake() const { eventfd_write(bell_.get(), 1); }

void Dialer::Run() {
  const absl::MutexLock lock(&mutex_);
  for (bool accepts = true; !closed_;) {
    for (const LinkKey& key : std::exchange(wanted_, {})) Dial(key);
    std::vector<pollfd> polled;
    polled.reserve(kLanes + attempts_.size() + 1);
    for (const SocketPtr& listener : listeners_) {
      polled.push_back({accepts && listener != nullptr ? listener->fd() : -1, POLLIN, 0});
    }
    for (const Attempt& attempt : attempts_) {
      // A blocked call stays open, or the other rank might report this one's exit first.
      const bool blocked = attempt.calls && links_[attempt.key].state == State::kBlocked;
      const int16_t events = attempt.calls && attempt.greeted == 0 ? POLLOUT : POLLIN;
      polled.push_back({blocked ? -1 : attempt.socket->fd(), events, 0});
    }
    polled.push_back({bell_.get(), POLLIN, 0});
    const int nap_ms = static_cast<int>(absl::ToInt64Milliseconds(WaitHook::kNap));
    mutex_.Unlock();
    poll(polled.data(), polled.size(), accepts && bell_ ? -1 : nap_ms);
    eventfd_t rings = 0;
    eventfd_read(bell_.get(), &rings);
    mutex_.Lock();
    if (closed_) break;

    auto result = polled.begin() + kLanes;
    for (auto attempt = attempts_.begin(); attempt != attempts_.end(); ++result) {
      const bool goes_on = result->revents == 0 ||
                           (attempt->calls ? ContinueCall(*attempt) : ContinueAnswer(*attempt));
      attempt = goes_on ? std::next(attempt) : attempts_.erase(attempt);
    }
    attempts_.remove_if([this](const Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return attempt.calls && links_[attempt.key].state == State::kConnected;
    });
    accepts = true;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (polled[lane].revents != 0) accepts &= Accept(static_cast<Lane>(lane));
    }
  }
  listeners_ = {};
  attempts_.clear();
}

void Dialer::Dial(LinkKey key) {
  if (links_[key].state != State::kCalling) return;
  const Listener& listener = addresses_[key.second][key.first];
  absl::StatusOr<SocketPtr> socket = OpenFor(listener.place);
  if (!socket.ok()) {
    links_[key] = {State::kBlocked, socket.status()};
  } else if (connect((*socket)->fd(), AsSockaddr(listener.place), sizeof(listener.place)) != 0 &&
             errno != EINPROGRESS) {
    FailCall(key, errno);
  } else {
    attempts_.push_back({.socket = *std::move(socket),
                         .key = key,
                         .calls = true,
                         .greeting = {listener.key, rank_}});
  }
}

// Returns false if it could not take a caller, who then stays in the listener's queue.
bool Dialer::Accept(Lane lane) {
  const int listener = listeners_[lane]->fd();
  absl::StatusOr<SocketPtr> socket =
      OpenPrivateSocket([&](int flags) { return accept4(listener, nullptr, nullptr, flags); });
  if (socket.ok()) {
    if (*socket != nullptr) attempts_.push_back({*std::move(socket), {lane, -1}});
    return true;
  }
  // A lower rank that is calling too will not answer.
  for (auto& [key, link] : links_) {
    if (key.first == lane && key.second < rank_ && link.state == State::kCalling) {
      link = {State::kBlocked, socket.status()};
    }
  }
  return false;
}

bool Dialer::ContinueCall(Attempt& attempt) {
  if (links_[attempt.key].state != State::kCalling) return false;
  const int fd = attempt.socket->fd();
  errno = ECONNRESET;  // If the other end has closed in good order.
  if (attempt.greeted == 0) {
    attempt.greeted = sizeof(Greeting);
    if (send(fd, &attempt.greeting, sizeof(Greeting), MSG_NOSIGNAL) == sizeof(Greeting))
      return true;
  } else if (char answer = 0; recv(fd, &answer, 1, 0) == 1) {
    HandOn(attempt);
    return false;
  } else if (errno == EAGAIN) {
    return true;
  }
  FailCall(attempt.key, errno);
  return false;
}

bool Dialer::ContinueAnswer(Attempt& attempt) {
  if (attempt.greeted == sizeof(Greeting)) return false;  // The caller has dropped it.
  const int fd = attempt.socket->fd();
  const ssize_t bytes = recv(fd, reinterpret_cast<char*>(&attempt.greeting) + attempt.greeted,
                             sizeof(Greeting) - attempt.greeted, 0);
  if (bytes <= 0) return bytes < 0 && errno == EAGAIN;
  attempt.greeted += bytes;
  if (attempt.greeted < sizeof(Greeting)) return true;
  if (attempt.greeting.key != own_[attempt.key.first].key) return false;
  attempt.key.second = static_cast<int>(attempt.greeting.rank);
  const State state = links_[attempt.key].state;
  if (state != State::kIdle && (state != State::kCalling || rank_ < attempt.key.second)) {
    return true;
  }
  const char answer = 0;
  send(fd, &answer, 1, MSG_NOSIGNAL);
  HandOn(attempt);
  return false;
}

void Dialer::HandOn(Attempt& attempt) {
  const auto [lane, rank] = attempt.key;
  const bool adopted = adopt_(lane, rank, std::move(attempt.socket));
  links_[attempt.key].state = adopted ? State::kConnected : State::kGone;
}

void Dialer::FailCall(LinkKey key, int error) {
  const gloo::transport::tcp::Address place(AsSockaddr(addresses_[key.second][key.first].place),
                                            sizeof(sockaddr_in6));
  const bool gone = error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
  const absl::Status cause = absl::ErrnoToStatus(error, absl::StrCat("cannot reach ", place.str()));
  links_[key] = {gone ? State::kGone : State::kBlocked, absl::UnavailableError(cause.message())};
}

}  // namespace shardline
