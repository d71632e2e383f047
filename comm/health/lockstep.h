#ifndef SHARDLINE_COMM_HEALTH_LOCKSTEP_H_
#define SHARDLINE_COMM_HEALTH_LOCKSTEP_H_

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "comm/collective/channel.h"
#include "comm/collective/exchange.h"

namespace shardline {

// Keeps ranks together through long work that each does by itself, and gives them one outcome.
//
// 1. A rank that works exchanges its state with the others a few times a second, so the channel's
//    deadline applies to a pause in the work and not to its length.
// 2. A rank that has ended goes on exchanging until all have, or one has failed.
// 3. The first rank that has failed then broadcasts its failure. The channel stays usable.
class Lockstep {
 public:
  // Without a channel the rank is alone.
  explicit Lockstep(Channel* channel = nullptr, std::string label = "")
      : channel_(channel), label_(std::move(label)) {}

  int rank() const { return channel_ == nullptr ? 0 : channel_->rank(); }
  int size() const { return channel_ == nullptr ? 1 : channel_->size(); }
  int job_rank(int rank) const { return channel_ == nullptr ? rank : channel_->job_rank(rank); }

  // Call it after each piece of work. It fails once another rank has, and Agree must still follow.
  absl::Status Tick();
  // Collective. Ends the work, and returns the first failure of any rank.
  absl::Status Agree(const absl::Status& own);

  // Collective, between one Agree and the next work.
  absl::StatusOr<std::string> Broadcast(std::string text, int root = 0);
  // Only rank 0 gets the texts.
  absl::StatusOr<std::vector<std::string>> Gather(std::string text);
  // Every rank's `own`, which must have one length, joined in rank order.
  template <typename T>
  absl::StatusOr<std::vector<T>> Exchange(std::span<const T> own) {
    if (size() == 1) return std::vector<T>(own.begin(), own.end());
    return shardline::Exchange<T>(*channel_, label_, own);
  }
  // For several ranks. Rank i's `sends[j]` becomes rank j's `receives[i]`.
  absl::Status AllToAll(std::vector<Piece> sends, std::vector<Piece> receives) {
    return channel_->Run({.kind = Collective::Kind::kAllToAll,
                          .label = label_,
                          .sends = std::move(sends),
                          .receives = std::move(receives)});
  }

 private:
  enum State : uint8_t { kWorking, kDone, kFailed };

  // Returns whether all are done.
  absl::StatusOr<bool> ExchangeStates(State state, const absl::Status& own);

  Channel* const channel_;
  const std::string label_;
  absl::Time exchanged_ = absl::Now();
  absl::Status failure_;  // That Tick has found.
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_HEALTH_LOCKSTEP_H_
