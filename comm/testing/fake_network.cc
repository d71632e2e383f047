#include "comm/testing/fake_network.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "comm/collective/route.h"
#include "core/base/wait_hook.h"

namespace shardline {
namespace {

struct Switch {
  absl::Mutex mutex;
  // By lane, tag, sender and receiver: the piece of whichever end came first.
  std::map<std::tuple<Lane, uint64_t, int, int>, std::pair<Piece, bool*>> waiting;
  std::set<int> disconnected;
  absl::Status failure;
};

class FakeNetwork final : public Network {
 public:
  FakeNetwork(std::shared_ptr<Switch> shared, int rank) : switch_(std::move(shared)), rank_(rank) {}

  std::optional<int> Transfer(Lane lane, std::span<const PeerPiece> sends,
                              std::span<const PeerPiece> receives,
                              KeepWaiting keep_waiting) override {
    struct Posted {
      std::tuple<Lane, uint64_t, int, int> key;
      int rank;
      bool done;
    };
    std::vector<Posted> all;
    all.reserve(sends.size() + receives.size());
    const absl::MutexLock lock(&switch_->mutex);
    for (const bool sending : {true, false}) {
      for (const auto& [rank, piece, tag] : sending ? sends : receives) {
        Posted& own = all.emplace_back(
            std::tuple(lane, tag, sending ? rank_ : rank, sending ? rank : rank_), rank, false);
        peers_.insert(rank);
        ++pieces_;
        if (sending) sent_bytes_ += std::ssize(piece);
        if (IsCut(rank)) continue;
        const auto [other, first] = switch_->waiting.try_emplace(own.key, piece, &own.done);
        if (first) continue;
        const auto [theirs, their_flag] = other->second;
        if (theirs.size() != piece.size()) std::abort();
        Copy(sending ? piece : theirs, sending ? theirs : piece);
        *their_flag = own.done = true;
        switch_->waiting.erase(other);
      }
    }
    const auto lost = [&](const Posted& one) { return !one.done && IsCut(one.rank); };
    const auto ended = [&] {
      return std::ranges::all_of(all, &Posted::done) || std::ranges::any_of(all, lost);
    };
    for (bool waits = true;
         waits && !switch_->mutex.AwaitWithTimeout(absl::Condition(&ended), WaitHook::kNap);) {
      switch_->mutex.Unlock();
      waits = keep_waiting();
      switch_->mutex.Lock();
    }
    for (const Posted& one : all) {
      if (!one.done) switch_->waiting.erase(one.key);
    }
    auto first = std::ranges::find_if(all, lost);
    if (first == all.end()) first = std::ranges::find(all, false, &Posted::done);
    return first == all.end() ? std::nullopt : std::optional(first->rank);
  }

  void Disconnect() override {
    const absl::MutexLock lock(&switch_->mutex);
    switch_->disconnected.insert(rank_);
  }

  absl::Status Explain(const absl::Status& failure) override {
    const absl::MutexLock lock(&switch_->mutex);
    switch_->failure.Update(failure);
    return switch_->failure;
  }

  FakeTraffic traffic() const {
    const absl::MutexLock lock(&switch_->mutex);
    return {static_cast<int>(peers_.size()), pieces_, sent_bytes_};
  }

 private:
  bool IsCut(int rank) const {
    return switch_->disconnected.contains(rank) || switch_->disconnected.contains(rank_);
  }

  const std::shared_ptr<Switch> switch_;
  const int rank_;
  std::set<int> peers_;
  int pieces_ = 0;
  int64_t sent_bytes_ = 0;
};

}  // namespace

std::vector<std::unique_ptr<Network>> MakeFakeNetworks(int ranks) {
  const auto shared = std::make_shared<Switch>();
  std::vector<std::unique_ptr<Network>> networks(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    networks[rank] = std::make_unique<FakeNetwork>(shared, rank);
  return networks;
}

FakeTraffic TrafficOf(const Network& fake) {
  return static_cast<const FakeNetwork&>(fake).traffic();
}

}  // namespace shardline
