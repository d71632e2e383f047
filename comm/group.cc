#include "comm/group.h"

#include <utility>

#include "comm/checked_channel.h"

namespace shardline {
namespace {

class HostCommunicator final : public Communicator {
 public:
  explicit HostCommunicator(std::unique_ptr<Channel> channel)
      : channel_(MakeCheckedChannel(std::move(channel))) {}

  int rank() const override { return channel_->rank(); }
  int size() const override { return channel_->size(); }
  void Abort() override { channel_->Abort(); }

  void Launch(Stream& stream, Collective collective) override {
    stream.Enqueue([this, call = std::move(collective)] { return channel_->Run(call); });
  }

 private:
  const std::unique_ptr<Channel> channel_;
};

}  // namespace

Group MakeHostGroup(std::unique_ptr<Channel> gather, std::unique_ptr<Channel> reduce,
                    std::unique_ptr<Channel> control) {
  return {.gather = std::make_unique<HostCommunicator>(std::move(gather)),
          .reduce = std::make_unique<HostCommunicator>(std::move(reduce)),
          .control = MakeCheckedChannel(std::move(control)),
          .shared_memory = nullptr};
}

}  // namespace shardline
