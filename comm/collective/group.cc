#include "comm/collective/group.h"

#include <utility>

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

}  // namespace

Group MakeHostGroup(HostChannels channels) {
  Group group;
  group.gather = std::make_unique<HostCommunicator>(std::move(channels.gather));
  group.reduce = std::make_unique<HostCommunicator>(std::move(channels.reduce));
  group.control = std::move(channels.control);
  group.background = std::move(channels.background);
  group.shared_memory = std::move(channels.shared_memory);
  group.fail = std::move(channels.fail);
  return group;
}

}  // namespace shardline
