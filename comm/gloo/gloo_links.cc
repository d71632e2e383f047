#include "comm/gloo/gloo_links.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <iterator>
#include <stdexcept>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "core/base/wait_hook.h"
#include "gloo/common/store.h"
#include "gloo/transport/context.h"
#include "gloo/transport/tcp/device.h"
#include "gloo/transport/unbound_buffer.h"

namespace shardline {
namespace {

using GlooBuffer = gloo::transport::UnboundBuffer;

constexpr uint64_t kDataSlot = 0;
constexpr uint64_t kUnansweredSlot = 1;
// Gloo closes all connections when a wait of its own times out.
constexpr std::chrono::hours kNever(24 * 365);

class StoreAdapter final : public gloo::IStore {
 public:
  explicit StoreAdapter(const GlooLinks::Store& store) : store_(store) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    Check(store_.set(key, {data.begin(), data.end()}));
  }
  std::vector<char> get(const std::string& key) override {
    const absl::StatusOr<std::string> value = store_.get(key);
    Check(value.status());
    return {value->begin(), value->end()};
  }
  void wait(const std::vector<std::string>& /*keys*/,
            const std::chrono::milliseconds& /*timeout*/) override {}

 private:
  static void Check(const absl::Status& status) {
    if (!status.ok()) throw std::runtime_error(std::string(status.message()));
  }

  const GlooLinks::Store& store_;
};

// As torch does, it makes do with the loopback address if the host's name has none.
std::shared_ptr<gloo::transport::Device> OpenDevice(const std::string& interface) {
  gloo::transport::tcp::attr place;
  place.iface = interface;
  try {
    return gloo::transport::tcp::CreateDevice(place);
  } catch (const std::exception&) {
    if (!interface.empty()) throw;
  }
  return gloo::transport::tcp::CreateDevice("127.0.0.1");
}

}  // namespace

class GlooLinks::LaneLinks {
 public:
  void Connect(int rank, int size, const Store& store, const std::string& interface,
               double timeout_s) {
    const auto context = OpenDevice(interface)->createContext(rank, size);
    context->setTimeout(absl::ToChronoMilliseconds(absl::Seconds(timeout_s)));
    StoreAdapter adapter(store);
    context->createAndConnectAllPairs(adapter);
    std::vector<std::unique_ptr<GlooBuffer>> unanswered(size);
    for (int peer = 0; peer < size; ++peer) {
      unanswered[peer] = context->createUnboundBuffer(nullptr, 0);
      if (peer != rank) unanswered[peer]->recv(peer, kUnansweredSlot);
    }
    const absl::MutexLock lock(&mutex_);
    context_ = context;
    unanswered_ = std::move(unanswered);
  }

  std::optional<int> Transfer(std::span<const Network::PeerPiece> sends,
                              std::span<const Network::PeerPiece> receives,
                              Network::KeepWaiting keep_waiting) {
    std::vector<Posted> all;
    int peer = 0;
    bool done = true;
    try {
      for (const bool sending : {false, true}) {
        for (const auto& [rank, piece] : sending ? sends : receives) {
          peer = rank;
          all.push_back({context_->createUnboundBuffer(piece.data(), piece.size()), rank, sending});
          sending ? all.back().buffer->send(rank, kDataSlot)
                  : all.back().buffer->recv(rank, kDataSlot);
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
    if (unanswered_.empty()) return false;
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

  std::shared_ptr<gloo::transport::Context> context_;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<GlooBuffer>> unanswered_ ABSL_GUARDED_BY(mutex_);
  std::vector<const Posted*> awaited_ ABSL_GUARDED_BY(mutex_);
  std::vector<Posted> abandoned_ ABSL_GUARDED_BY(mutex_);
};

GlooLinks::GlooLinks(int rank, int size) : rank_(rank), size_(size) {
  for (auto& lane : lanes_) lane = std::make_unique<LaneLinks>();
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

absl::Status GlooLinks::Connect(Lane lane, const Store& store, const std::string& interface,
                                double timeout_s) try {
  lanes_[lane]->Connect(rank_, size_, store, interface, timeout_s);
  return absl::OkStatus();
} catch (const std::exception& error) {
  return absl::UnavailableError(error.what());
}

std::optional<int> GlooLinks::Transfer(Lane lane, std::span<const Network::PeerPiece> sends,
                                       std::span<const Network::PeerPiece> receives,
                                       Network::KeepWaiting keep_waiting) {
  return lanes_[lane]->Transfer(sends, receives, keep_waiting);
}

void GlooLinks::Disconnect() {
  for (const auto& lane : lanes_) lane->Disconnect();
}

bool GlooLinks::IsCutOff(int rank) const {
  return std::ranges::any_of(lanes_, [&](const auto& lane) { return lane->IsCutOff(rank); });
}

}  // namespace shardline
