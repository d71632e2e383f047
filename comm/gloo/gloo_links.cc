#include "comm/gloo/gloo_links.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <exception>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "comm/gloo/dialer.h"
#include "core/base/status_macros.h"
#include "core/base/wait_hook.h"
#include "gloo/transport/tcp/context.h"
#include "gloo/transport/tcp/device.h"
#include "gloo/transport/tcp/pair.h"
#include "gloo/transport/unbound_buffer.h"

namespace shardline {
namespace {

namespace tcp = gloo::transport::tcp;

using GlooBuffer = gloo::transport::UnboundBuffer;

// Data takes the slot of twice its tag.
constexpr uint64_t kUnansweredSlot = 1;
// Gloo closes all connections when a wait of its own times out.
constexpr std::chrono::hours kNever(24 * 365);

// Gloo's own way to connect blocks until both ranks take it, and does not notice an exit.
class AdoptedPair final : public tcp::Pair {
 public:
  using Pair::Pair;
  void Adopt(SocketPtr socket) { connectCallback(std::move(socket), tcp::Error::kSuccess); }
};

// As torch does, it makes do with the loopback address if the host's name has none.
tcp::attr PlaceOf(const std::string& interface) {
  tcp::attr place = tcp::attr();
  place.iface = interface;
  try {
    return tcp::CreateDeviceAttr(place);
  } catch (const std::exception&) {
    if (!interface.empty()) throw;
  }
  return tcp::CreateDeviceAttr("127.0.0.1");
}

}  // namespace

class GlooLinks::LaneLinks {
 public:
  void Open(int rank, int size, const tcp::attr& place) {
    device_ = std::make_shared<tcp::Device>(place);
    const absl::MutexLock lock(&mutex_);
    context_ = std::make_shared<tcp::Context>(device_, rank, size);
  }

  bool Adopt(int peer, SocketPtr socket) try {
    const absl::MutexLock lock(&mutex_);
    auto made = std::make_unique<AdoptedPair>(context_.get(), device_.get(), peer, kNever);
    AdoptedPair& pair = *made;
    context_->getPair(peer) = std::move(made);
    pair.Adopt(std::move(socket));
    std::unique_ptr<GlooBuffer> unanswered = context_->createUnboundBuffer(nullptr, 0);
    unanswered->recv(peer, kUnansweredSlot);
    unanswered_[peer] = std::move(unanswered);
    return true;
  } catch (const std::exception&) {
    return false;
  }

  // All the ranks have been adopted.
  std::optional<int> Transfer(std::span<const Network::PeerPiece> sends,
                              std::span<const Network::PeerPiece> receives,
                              Network::KeepWaiting keep_waiting) {
    std::vector<Posted> all;
    int peer = 0;
    bool done = true;
    try {
      for (const bool sending : {false, true}) {
        for (const auto& [rank, piece, tag] : sending ? sends : receives) {
          peer = rank;
          all.push_back({context_->createUnboundBuffer(piece.data(), piece.size()), rank, sending});
          sending ? all.back().buffer->send(rank, 2 * tag) : all.back().buffer->recv(rank, 2 * tag);
        }
      }
      for (auto posted = all.begin(); done && posted != all.end(); ++posted) {
        peer = posted->rank;
        done = Await(*posted, keep_waiting);
      }
    } catch (const std::exception&) {
      done = false;
    }
    if (done) return std::nullopt;
    // Gloo disconnects a rank whose data arrives for a buffer that is gone, and that rank would
    // blame this one.
    const absl::MutexLock lock(&mutex_);
    std::ranges::move(all, std::back_inserter(abandoned_));
    return peer;
  }

  void Interrupt() {
    const absl::MutexLock lock(&mutex_);
    for (const Posted* posted : awaited_) {
      posted->sending ? posted->buffer->abortWaitSend() : posted->buffer->abortWaitRecv();
    }
  }

  bool IsCutOff(int rank) {
    const absl::MutexLock lock(&mutex_);
    if (!unanswered_.contains(rank)) return false;
    unanswered_[rank]->abortWaitRecv();
    return Throws([&buffer = *unanswered_[rank]] { buffer.waitRecv(kNever); });
  }

  // Gloo's `close` would reset the connections, and lose what has been sent but not yet read.
  void Disconnect() {
    const absl::MutexLock lock(&mutex_);
    if (unanswered_.empty()) return;
    Throws(
        [&] { context_->createUnboundBuffer(nullptr, 0)->waitRecv(std::chrono::milliseconds(1)); });
  }

 private:
  struct Posted {
    std::unique_ptr<GlooBuffer> buffer;
    int rank;
    bool sending;
  };

  template <typename Call>
  static bool Throws(const Call& call) {
    try {
      call();
      return false;
    } catch (const std::exception&) {
      return true;
    }
  }

  // Returns whether the piece has moved, at the latest after a nap.
  bool Nap(const Posted& posted) {
    {
      const absl::MutexLock lock(&mutex_);
      awaited_.push_back(&posted);
    }
    const absl::Cleanup leave = [&] {
      const absl::MutexLock lock(&mutex_);
      std::erase(awaited_, &posted);
    };
    return posted.sending ? posted.buffer->waitSend(kNever) : posted.buffer->waitRecv(kNever);
  }

  // A piece may have moved just before its connection closed, and an interruption hides that once.
  bool Await(const Posted& posted, Network::KeepWaiting keep_waiting) {
    while (!Nap(posted)) {
      if (IsCutOff(posted.rank)) return Nap(posted) || Nap(posted);
      if (!keep_waiting()) return false;
    }
    return true;
  }

  std::shared_ptr<tcp::Device> device_;
  std::shared_ptr<tcp::Context> context_;
  absl::Mutex mutex_;
  std::map<int, std::unique_ptr<GlooBuffer>> unanswered_ ABSL_GUARDED_BY(mutex_);
  std::vector<const Posted*> awaited_ ABSL_GUARDED_BY(mutex_);
  std::vector<Posted> abandoned_ ABSL_GUARDED_BY(mutex_);
};

GlooLinks::GlooLinks(int rank, int size) : rank_(rank), size_(size) {
  for (auto& lane : lanes_) lane = std::make_unique<LaneLinks>();
  dialer_ = std::make_unique<Dialer>(rank, [this](Lane lane, int peer, SocketPtr socket) {
    return peer >= 0 && peer < size_ && lanes_[lane]->Adopt(peer, std::move(socket));
  });
  interrupter_ = std::thread([this] {
    while (!stop_.WaitForNotificationWithTimeout(WaitHook::kNap)) {
      for (const auto& lane : lanes_) lane->Interrupt();
    }
  });
}

GlooLinks::~GlooLinks() {
  Disconnect();
  stop_.Notify();
  interrupter_.join();
}

absl::Status GlooLinks::Listen(Lane lane, const std::string& interface) try {
  const tcp::attr place = PlaceOf(interface);
  lanes_[lane]->Open(rank_, size_, place);
  first_lane_ = first_lane_.value_or(lane);
  return dialer_->Listen(lane, place.ai_addr);
} catch (const std::exception& error) {
  return absl::UnavailableError(error.what());
}

std::string GlooLinks::address() const {
  const Dialer::Address own = dialer_->address();
  return {reinterpret_cast<const char*>(&own), sizeof(own)};
}

absl::Status GlooLinks::Connect(std::string_view addresses) {
  if (!first_lane_.has_value()) return absl::FailedPreconditionError("no lane is open");
  const Lane lane = *first_lane_;
  std::vector<Dialer::Address> all(size_);
  const Piece piece(reinterpret_cast<char*>(all.data()), all.size() * sizeof(Dialer::Address));
  const auto move = [&](const std::vector<Network::PeerPiece>& sends,
                        const std::vector<Network::PeerPiece>& receives) {
    const std::optional<int> lost = Transfer(lane, sends, receives, [] { return true; });
    if (!lost.has_value()) return absl::OkStatus();
    absl::Status error = dialer_->link(lane, *lost).error;
    error.Update(absl::UnavailableError("a connection was closed"));
    return error;
  };
  if (rank_ > 0) {
    SHARDLINE_RETURN_IF_ERROR(move({}, {{(rank_ - 1) / 2, piece}}));
  } else if (addresses.size() == piece.size()) {
    std::memcpy(piece.data(), addresses.data(), piece.size());
  } else {
    return absl::InvalidArgumentError("the list of the ranks' addresses is damaged");
  }
  dialer_->SetAddresses(all);
  std::vector<Network::PeerPiece> children;
  for (const int child : {2 * rank_ + 1, 2 * rank_ + 2}) {
    if (child < size_) children.push_back({child, piece});
  }
  return move(children, {});
}

std::optional<int> GlooLinks::Transfer(Lane lane, std::span<const Network::PeerPiece> sends,
                                       std::span<const Network::PeerPiece> receives,
                                       Network::KeepWaiting keep_waiting) {
  using State = Dialer::State;
  std::vector<int> called;
  for (const auto& pieces : {sends, receives}) {
    for (const auto& [rank, piece, tag] : pieces) {
      if (dialer_->Call(lane, rank).state != State::kConnected) called.push_back(rank);
    }
  }
  for (const int rank : called) {
    while (true) {
      const State state = dialer_->Call(lane, rank, WaitHook::kNap).state;
      if (state == State::kConnected) break;
      if (state == State::kGone || state == State::kBlocked || !keep_waiting()) return rank;
    }
  }
  return lanes_[lane]->Transfer(sends, receives, keep_waiting);
}

absl::Status GlooLinks::Obstacle(Lane lane, int rank) const {
  const Dialer::Link link = dialer_->link(lane, rank);
  return link.state == Dialer::State::kBlocked ? link.error : absl::OkStatus();
}

void GlooLinks::Disconnect() {
  dialer_->Close();
  for (const auto& lane : lanes_) lane->Disconnect();
}

bool GlooLinks::IsCutOff(int rank) const {
  for (int lane = 0; lane < kLanes; ++lane) {
    const Dialer::State state = dialer_->link(static_cast<Lane>(lane), rank).state;
    if (state == Dialer::State::kGone || lanes_[lane]->IsCutOff(rank)) return true;
  }
  return false;
}

void GlooLinks::Watch(int rank) {
  if (first_lane_.has_value() && rank != rank_) dialer_->Call(*first_lane_, rank);
}

}  // namespace shardline
