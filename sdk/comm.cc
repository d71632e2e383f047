#include "shardline/comm.h"

#include <array>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/health/failure.h"
#include "comm/hosts/checked_channel.h"
#include "comm/start/launcher.h"
#include "core/base/status_macros.h"
#include "sdk/border.h"
#include "sdk/connect.h"

namespace shardline::sdk {
namespace {

using Kind = Collective::Kind;
using Inner = shardline::Scalar;
using InnerOp = shardline::ReduceOp;

// In the order of the SDK's enumerations.
constexpr std::array kScalarsInside = {Inner::kUint8,   Inner::kInt32,    Inner::kInt64,
                                       Inner::kFloat16, Inner::kBFloat16, Inner::kFloat32,
                                       Inner::kFloat64};
constexpr std::array kOpsInside = {InnerOp::kSum, InnerOp::kAverage, InnerOp::kProduct,
                                   InnerOp::kMin, InnerOp::kMax};
constexpr int64_t kMostBytes = int64_t{1} << 44;

class ChannelCommunicator final : public Communicator {
 public:
  ChannelCommunicator(std::shared_ptr<Connection> connection, std::unique_ptr<Channel> channel)
      : connection_(std::move(connection)), channel_(std::move(channel)) {}

  int rank() const override { return channel_->rank(); }
  int size() const override { return channel_->size(); }

  Status Barrier() override { return Run({.kind = Kind::kBarrier}); }

  Status Broadcast(void* data, int64_t bytes, int root) override {
    return Run({.kind = Kind::kBroadcast, .receive = data, .bytes = bytes, .root = root});
  }

  Status AllGather(const void* send, void* receive, int64_t bytes) override {
    return Run({.kind = Kind::kAllGather, .send = send, .receive = receive, .bytes = bytes});
  }

  Status AllToAll(const void* send, void* receive, int64_t bytes) override {
    return Run({.kind = Kind::kAllToAll, .send = send, .receive = receive, .bytes = bytes});
  }

  Status AllReduce(void* data, int64_t count, Scalar scalar, ReduceOp op) override {
    return Reduce({.kind = Kind::kAllReduce, .receive = data}, count, scalar, op);
  }

  Status ReduceScatter(const void* send, void* receive, int64_t count, Scalar scalar,
                       ReduceOp op) override {
    return Reduce({.kind = Kind::kReduceScatter, .send = send, .receive = receive}, count, scalar,
                  op);
  }

  void Abort() override { connection_->Abort(); }

 private:
  Status Reduce(Collective call, int64_t count, Scalar scalar, ReduceOp op) {
    return Guarded([&] {
      call.scalar = kScalarsInside.at(static_cast<size_t>(scalar));
      call.op = kOpsInside.at(static_cast<size_t>(op));
      call.bytes = count < 0 || count > kMostBytes ? -1 : count * InfoOf(call.scalar).bytes;
      return Checked(call);
    });
  }

  Status Run(const Collective& call) {
    return Guarded([&] { return Checked(call); });
  }

  // After a call that one rank has refused, its next would pair with the others' last.
  absl::Status Checked(const Collective& call) {
    if (size() > 1 && !connection_->status().ok()) return connection_->Fail(connection_->status());
    absl::Status status = Try(call);
    if (size() == 1 || !absl::IsInvalidArgument(status)) return status;
    connection_->Fail(OnRank(rank(), absl::AbortedError(status.message()))).IgnoreError();
    return status;
  }

  absl::Status Try(const Collective& call) {
    if (call.bytes < 0 || call.bytes > kMostBytes) {
      return absl::InvalidArgumentError("a collective's size is negative, or over 16 TiB");
    }
    if ((call.send == nullptr && call.send_bytes(size()) > 0) ||
        (call.receive == nullptr && call.receive_bytes(size()) > 0)) {
      return absl::InvalidArgumentError(absl::StrCat(Describe(call), " has a null buffer"));
    }
    return channel_->Run(call);
  }

  const std::shared_ptr<Connection> connection_;
  const std::unique_ptr<Channel> channel_;
};

}  // namespace

Result<Job> JobFromEnvironment(const std::string& directory) {
  return Guarded([&]() -> absl::StatusOr<Job> {
    SHARDLINE_ASSIGN_OR_RETURN(const Launch launch, FindLaunch());
    Job job = {launch.rank, launch.size, launch.local_rank.value_or(0), launch.name};
    if (launch.one_host) return job;
    if (directory.empty()) {
      return absl::InvalidArgumentError(
          "the launcher does not say that all ranks are on one host. Give JobFromEnvironment a "
          "directory that they share, or use JobFromMpi");
    }
    SHARDLINE_ASSIGN_OR_RETURN(job.store, In(OpenFileStore(directory)));
    return job;
  });
}

Result<std::unique_ptr<Communicator>> Communicator::Create(const Job& job) {
  return Guarded([&]() -> absl::StatusOr<std::unique_ptr<Communicator>> {
    SHARDLINE_ASSIGN_OR_RETURN(const Membership member, Connect(job));
    SHARDLINE_ASSIGN_OR_RETURN(auto channel, OpenChannel(member.connection, kControlLane));
    return std::make_unique<ChannelCommunicator>(member.connection, std::move(channel));
  });
}

}  // namespace shardline::sdk
