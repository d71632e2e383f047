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
#include "comm/exchange.h"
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
  explicit CheckedChannel(std::unique_ptr<Channel> channel) : channel_(std::move(channel)) {}

  int rank() const override { return channel_->rank(); }
  int size() const override { return channel_->size(); }
  void Abort() override { channel_->Abort(); }

  absl::Status Run(const Collective& call) override {
    if (status_.ok()) status_ = CompareCalls(*channel_, call.label, Describe(call), call.history);
    // The comparison is a barrier already.
    if (status_.ok() && call.kind != Collective::Kind::kBarrier && call.bytes > 0) {
      status_ = channel_->Run(call);
    }
    return status_;
  }

 private:
  const std::unique_ptr<Channel> channel_;
  absl::Status status_;
};

}  // namespace

absl::Status CompareCalls(Channel& channel, const std::string& label,
                          const std::string& description, uint64_t history) {
  Call own{.fingerprint = Fingerprint(std::as_bytes(std::span(description))) ^ history};
  description.copy(own.description.data(), own.description.size() - 1);
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<Call> calls,
                             Exchange<Call>(channel, label, {&own, 1}));
  const auto same = [&](const Call& call) { return call.fingerprint == own.fingerprint; };
  if (std::ranges::all_of(calls, same)) return absl::OkStatus();

  std::map<std::string, std::vector<int>> callers;
  for (int rank = 0; rank < channel.size(); ++rank) {
    callers[calls[rank].description.data()].push_back(rank);
  }
  std::string message = "the ranks called different operations:";
  for (const auto& [text, ranks] : callers) {
    absl::StrAppend(&message, "\n  rank ", absl::StrJoin(ranks, ", "), ": ", text);
  }
  return absl::AbortedError(message);
}

std::unique_ptr<Channel> MakeCheckedChannel(std::unique_ptr<Channel> channel) {
  return std::make_unique<CheckedChannel>(std::move(channel));
}

}  // namespace shardline
