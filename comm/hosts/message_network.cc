#include "comm/hosts/message_network.h"

#include <array>
#include <atomic>
#include <cstring>
#include <set>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "comm/collective/route.h"
#include "comm/health/failure.h"
#include "core/base/poll.h"
#include "core/base/wait_hook.h"

namespace shardline {
namespace {

// What stores commonly allow for a value.
constexpr int64_t kMessageBytes = int64_t{1} << 20;

// A transport cannot close a connection. So Disconnect sends every other host's ranks a *close
// message*, with this rank's failure if it has one. A rank that waits looks for that message too,
// and takes the failure in it as its own.
class MessageNetwork final : public Network {
 public:
  MessageNetwork(std::shared_ptr<MessageTransport> transport, std::string prefix,
                 std::vector<int> elsewhere)
      : transport_(std::move(transport)),
        prefix_(std::move(prefix)),
        elsewhere_(std::move(elsewhere)) {}

  std::optional<int> Transfer(Lane lane, std::span<const PeerPiece> sends,
                              std::span<const PeerPiece> receives,
                              KeepWaiting keep_waiting) override {
    const auto topic = [&](uint64_t tag) {
      return absl::StrCat(prefix_, "-", static_cast<int>(lane), "-", tag);
    };
    for (const auto& [rank, piece, tag] : sends) {
      for (int64_t done = 0; done < std::ssize(piece); done += kMessageBytes) {
        const Piece part = Window(piece, done, kMessageBytes);
        if (disconnected_ || !Note(transport_->Send(rank, topic(tag), {part.data(), part.size()})))
          return rank;
      }
    }
    for (const auto& [rank, piece, tag] : receives) {
      awaited_[lane] = rank + 1;
      for (int64_t done = 0; done < std::ssize(piece); done += kMessageBytes) {
        if (!Await({rank, Window(piece, done, kMessageBytes)}, topic(tag), keep_waiting))
          return rank;
      }
    }
    awaited_[lane] = 0;
    return std::nullopt;
  }

  void Disconnect() override {
    if (disconnected_.exchange(true)) return;
    const absl::MutexLock lock(&mutex_);
    for (const int rank : elsewhere_) {
      if (HasLeft(rank)) continue;
      transport_->Send(rank, CloseTopic(), SerializeFailure(cause_)).IgnoreError();
    }
  }

  absl::Status Explain(const absl::Status& failure) override {
    const absl::MutexLock lock(&mutex_);
    std::set<int> silent;
    for (const int rank : awaited_) {
      if (rank > 0 && !HasLeft(rank - 1)) silent.insert(rank - 1);
    }
    Failure own = FailureOf(failure);
    if (absl::IsDeadlineExceeded(failure)) own.mutable_unheard()->Add(silent.begin(), silent.end());
    cause_.Update(ToStatus(own));
    return cause_;
  }

 private:
  std::string CloseTopic() const { return prefix_ + "-end"; }

  bool Note(const absl::Status& status) {
    const absl::MutexLock lock(&mutex_);
    if (!status.ok()) cause_.Update(absl::UnavailableError(status.message()));
    return status.ok();
  }

  bool HasLeft(int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (left_.contains(rank)) return true;
    const std::optional<std::string> text =
        transport_->Receive(rank, CloseTopic()).value_or(std::nullopt);
    if (!text.has_value()) return false;
    cause_.Update(ParseFailure(*text));
    left_.insert(rank);
    return true;
  }

  bool Await(const PeerPiece& transfer, const std::string& topic, KeepWaiting keep_waiting) {
    std::optional<std::string> bytes;
    const auto ended = [&] {
      // Asked first, so that what a rank sent before its close message is still found.
      absl::ReleasableMutexLock lock(&mutex_);
      const bool left = HasLeft(transfer.rank);
      lock.Release();
      absl::StatusOr<std::optional<std::string>> next = transport_->Receive(transfer.rank, topic);
      if (!Note(next.status())) return true;
      bytes = *std::move(next);
      return bytes.has_value() || left || disconnected_;
    };
    while (!Poll(ended, WaitHook::kNap)) {
      if (!keep_waiting()) break;
    }
    if (!bytes.has_value()) return false;
    if (bytes->size() != transfer.piece.size()) {
      return Note(absl::DataLossError(absl::StrCat("a message from rank ", transfer.rank, " has ",
                                                   bytes->size(), " bytes, and not ",
                                                   transfer.piece.size())));
    }
    std::memcpy(transfer.piece.data(), bytes->data(), bytes->size());
    return true;
  }

  const std::shared_ptr<MessageTransport> transport_;
  const std::string prefix_;
  const std::vector<int> elsewhere_;
  std::atomic<bool> disconnected_ = false;
  // For each lane, one more than the rank that it waits for, or 0.
  std::array<std::atomic<int>, kLanes> awaited_ = {};
  absl::Mutex mutex_;
  std::set<int> left_ ABSL_GUARDED_BY(mutex_);
  absl::Status cause_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Network> MakeMessageNetwork(std::shared_ptr<MessageTransport> transport,
                                            std::string prefix, std::vector<int> elsewhere) {
  return std::make_unique<MessageNetwork>(std::move(transport), std::move(prefix),
                                          std::move(elsewhere));
}

}  // namespace shardline
