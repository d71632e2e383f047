#include "comm/health/lockstep.h"

#include <algorithm>

#include "comm/health/failure.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::Status Lockstep::Tick() {
  constexpr absl::Duration kInterval = absl::Milliseconds(200);
  if (size() > 1 && failure_.ok() && absl::AbsDuration(absl::Now() - exchanged_) >= kInterval) {
    failure_ = ExchangeStates(kWorking, absl::OkStatus()).status();
  }
  return failure_;
}

absl::Status Lockstep::Agree(const absl::Status& own) {
  if (size() == 1) return own;
  SHARDLINE_RETURN_IF_ERROR(std::exchange(failure_, absl::OkStatus()));
  for (bool done = false; !done;) {
    SHARDLINE_ASSIGN_OR_RETURN(done, ExchangeStates(own.ok() ? kDone : kFailed, own));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Lockstep::ExchangeStates(State state, const absl::Status& own) {
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<State> states, Exchange<State>({&state, 1}));
  exchanged_ = absl::Now();
  const auto failed = static_cast<int>(std::ranges::find(states, kFailed) - states.begin());
  if (failed == size()) return std::ranges::count(states, kDone) == size();
  SHARDLINE_ASSIGN_OR_RETURN(const std::string bytes, Broadcast(SerializeFailure(own), failed));
  const bool everywhere = std::ranges::count(states, kFailed) == size();
  return everywhere ? ParseFailure(bytes) : OnRank(job_rank(failed), ParseFailure(bytes));
}

absl::StatusOr<std::string> Lockstep::Broadcast(std::string text, int root) {
  if (size() == 1) return text;
  const int64_t bytes = std::ssize(text);
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, Exchange<int64_t>({&bytes, 1}));
  text.resize(sizes[root]);
  SHARDLINE_RETURN_IF_ERROR(channel_->Run({.kind = Collective::Kind::kBroadcast,
                                           .label = label_,
                                           .receive = text.data(),
                                           .bytes = sizes[root],
                                           .root = root}));
  return text;
}

absl::StatusOr<std::vector<std::string>> Lockstep::Gather(std::string text) {
  if (size() == 1) return std::vector{std::move(text)};
  const int64_t bytes = std::ssize(text);
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, Exchange<int64_t>({&bytes, 1}));
  // Rank 0's own is often much the longest, and need not travel.
  const int64_t most = *std::max_element(sizes.begin() + 1, sizes.end());
  std::string sent = rank() == 0 ? "" : text;
  sent.resize(most);
  std::string all(rank() == 0 ? most * size() : 0, '\0');
  SHARDLINE_RETURN_IF_ERROR(channel_->Run({.kind = Collective::Kind::kGather,
                                           .label = label_,
                                           .send = sent.data(),
                                           .receive = all.data(),
                                           .bytes = most}));
  std::vector<std::string> texts;
  if (rank() != 0) return texts;
  texts.push_back(std::move(text));
  for (int peer = 1; peer < size(); ++peer) texts.push_back(all.substr(peer * most, sizes[peer]));
  return texts;
}

}  // namespace shardline
