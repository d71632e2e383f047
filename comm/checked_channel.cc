#include "comm/checked_channel.h"

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/fingerprint.h"
#include "core/status_macros.h"

namespace shardline {
namespace {

struct Call {
  uint64_t fingerprint = 0;
  std::array<char, 184> description = {};  // Cut to fit, and ended by a zero.
};

class CheckedChannel final : public Channel {
 public:
  explicit CheckedChannel(std::unique_ptr<Channel> channel)
      : channel_(std::move(channel)), calls_(channel_->size()) {}

  int rank() const override { return channel_->rank(); }
  int size() const override { return channel_->size(); }
  void Abort() override { channel_->Abort(); }

  absl::Status Run(const Collective& collective) override {
    if (status_.ok()) status_ = Compare(collective);
    // The comparison is a barrier already.
    if (status_.ok() && collective.kind != Collective::Kind::kBarrier && collective.bytes > 0) {
      status_ = channel_->Run(collective);
    }
    return status_;
  }

 private:
  absl::Status Compare(const Collective& collective) {
    const std::string description = Describe(collective);
    Call own{.fingerprint = Fingerprint(std::as_bytes(std::span(description)))};
    description.copy(own.description.data(), own.description.size() - 1);
    SHARDLINE_RETURN_IF_ERROR(channel_->Run({.kind = Collective::Kind::kAllGather,
                                             .label = collective.label,
                                             .send = &own,
                                             .receive = calls_.data(),
                                             .bytes = sizeof(Call)}));
    const auto same = [&](const Call& call) { return call.fingerprint == own.fingerprint; };
    return std::ranges::all_of(calls_, same) ? absl::OkStatus() : Mismatch();
  }

  absl::Status Mismatch() const {
    std::map<std::string, std::vector<int>> callers;
    for (int rank = 0; rank < size(); ++rank) {
      callers[calls_[rank].description.data()].push_back(rank);
    }
    std::string message = "the ranks called different operations:";
    for (const auto& [description, ranks] : callers) {
      absl::StrAppend(&message, "\n  rank ", absl::StrJoin(ranks, ", "), ": ", description);
    }
    return absl::AbortedError(message);
  }

  const std::unique_ptr<Channel> channel_;
  std::vector<Call> calls_;
  absl::Status status_;
};

}  // namespace

std::unique_ptr<Channel> MakeCheckedChannel(std::unique_ptr<Channel> channel) {
  return std::make_unique<CheckedChannel>(std::move(channel));
}

}  // namespace shardline
