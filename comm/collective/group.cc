#include "comm/collective/group.h"

#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/collective/exchange.h"
#include "core/base/fingerprint.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

class HostCommunicator final : public Communicator {
 public:
  explicit HostCommunicator(std::unique_ptr<Channel> channel) : channel_(std::move(channel)) {}

  int rank() const override { return channel_->rank(); }
  int size() const override { return channel_->size(); }
  void Abort() override { channel_->Abort(); }

  void LaunchTogether(Stream& stream, std::vector<Collective> collectives) override {
    for (Collective& collective : collectives) {
      stream.Enqueue([this, call = std::move(collective)] { return channel_->Run(call); });
    }
  }

 private:
  const std::unique_ptr<Channel> channel_;
};

// A channel of some ranks. The others do not see its mismatch, so it tells them.
class NarrowChannel final : public Channel {
 public:
  NarrowChannel(std::unique_ptr<Channel> channel, FailGroup fail)
      : channel_(std::move(channel)), fail_(std::move(fail)) {}

  int rank() const override { return channel_->rank(); }
  int size() const override { return channel_->size(); }
  int job_rank(int rank) const override { return channel_->job_rank(rank); }
  void Abort() override { channel_->Abort(); }

  absl::Status Run(const Collective& collective) override {
    const absl::Status status = channel_->Run(collective);
    return absl::IsAborted(status) ? fail_(status) : status;
  }

 private:
  const std::unique_ptr<Channel> channel_;
  const FailGroup fail_;
};

// `tell` is null for the channels of all ranks.
std::unique_ptr<Channel> Telling(std::unique_ptr<Channel> channel, const FailGroup& tell) {
  if (tell == nullptr) return channel;
  return std::make_unique<NarrowChannel>(std::move(channel), tell);
}

void Adopt(SubgroupChannels& channels, const FailGroup& tell, Subgroup& group) {
  const auto wrap = [&](std::unique_ptr<Channel> channel) {
    return channel == nullptr
               ? nullptr
               : std::make_unique<HostCommunicator>(Telling(std::move(channel), tell));
  };
  group.gather = wrap(std::move(channels.gather));
  group.reduce = wrap(std::move(channels.reduce));
  group.shared_memory = std::move(channels.shared_memory);
  group.hosts = std::move(channels.hosts);
}

}  // namespace

absl::StatusOr<std::vector<int>> AgreeOnSplit(Channel& control, const std::vector<int>& colors,
                                              SubgroupUse use) {
  const uint64_t own = Fingerprint(std::as_bytes(std::span(colors)), static_cast<uint64_t>(use));
  SHARDLINE_ASSIGN_OR_RETURN(const int differing,
                             FirstDifferingRank(control, "the choice of subgroups", own));
  if (differing != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the subgroups of rank ", control.job_rank(differing),
                     " differ from those of rank ", control.job_rank(0)));
  }
  if (std::ssize(colors) != control.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("a split has ", colors.size(), " colors for ", control.size(), " ranks"));
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < control.size(); ++rank) {
    if (colors[rank] == colors[control.rank()]) ranks.push_back(rank);
  }
  return ranks;
}

Group MakeHostGroup(HostChannels channels) {
  Group group;
  const FailGroup tell = channels.everyone != nullptr ? channels.fail : nullptr;
  Adopt(channels, tell, group);
  group.control = Telling(std::move(channels.control), tell);
  group.everyone = std::move(channels.everyone);
  group.background = std::move(channels.background);
  group.fail = std::move(channels.fail);
  group.split = [split = std::move(channels.split), control = group.control.get(),
                 fail = group.fail](const std::vector<int>& colors,
                                    SubgroupUse use) -> absl::StatusOr<Subgroup> {
    SHARDLINE_ASSIGN_OR_RETURN(SubgroupChannels narrow, split(*control, colors, use));
    Subgroup subgroup;
    Adopt(narrow, fail, subgroup);
    return subgroup;
  };
  return group;
}

}  // namespace shardline
