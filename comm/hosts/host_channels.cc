#include "comm/hosts/host_channels.h"

#include <sys/mman.h>

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/hosts/checked_channel.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"

namespace shardline {
namespace {

constexpr int kMadviseCollapse = 25;  // Linux 6.1; newer than the sysroot.

class ShmMemory final : public SharedMemory {
 public:
  explicit ShmMemory(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override {
    const absl::StatusOr<Buffer> buffer = MapAndReserveShare(bytes, purpose);
    if (!buffer.ok()) return connection_->Fail(buffer.status());
    const std::string what = absl::StrCat("the allocation of ", purpose);
    SHARDLINE_RETURN_IF_ERROR(
        connection_->control_block().Barrier({kSideLane, what, connection_->timeout_s()}));
    Collapse(*buffer, 0, bytes);
    return buffer->Slice(0, bytes);
  }

 private:
  absl::StatusOr<Buffer> MapAndReserveShare(int64_t bytes, std::string_view purpose) {
    ShmFile& file = connection_->file();
    const Topology& topology = connection_->topology();
    const int64_t offset = file.size();
    SHARDLINE_ASSIGN_OR_RETURN(Buffer buffer, file.Append(bytes, purpose));
    const int64_t share = RoundUp(CeilDiv(bytes, topology.size()), kHugePageBytes);
    const int64_t begin = std::min(bytes, share * topology.rank());
    const int64_t length = std::min(share, bytes - begin);
    SHARDLINE_RETURN_IF_ERROR(file.Reserve(offset + begin, length, purpose));
    Collapse(buffer, begin, length);
    return buffer;
  }

  // Asks for huge pages, which most hosts do not give shared memory by themselves. Only a hint.
  static void Collapse(const Buffer& buffer, int64_t begin, int64_t bytes) {
    if (bytes >= kHugePageBytes) madvise(buffer.data() + begin, bytes, kMadviseCollapse);
  }

  const std::shared_ptr<Connection> connection_;
};

}  // namespace

absl::StatusOr<HostChannels> OpenHostChannels(const std::shared_ptr<Connection>& connection) {
  HostChannels channels;
  SHARDLINE_ASSIGN_OR_RETURN(channels.gather, OpenChannel(connection, kGatherLane));
  SHARDLINE_ASSIGN_OR_RETURN(channels.reduce, OpenChannel(connection, kReduceLane));
  SHARDLINE_ASSIGN_OR_RETURN(channels.control, OpenChannel(connection, kControlLane));
  SHARDLINE_ASSIGN_OR_RETURN(channels.background, OpenChannel(connection, kBackgroundLane));
  if (connection->network() == nullptr)
    channels.shared_memory = std::make_unique<ShmMemory>(connection);
  channels.fail = std::bind_front(&Connection::Fail, connection);
  channels.status = std::bind_front(&Connection::status, connection);
  for (int host = 0; host < connection->topology().hosts(); ++host) {
    channels.hosts.push_back(connection->topology().members(host));
  }
  return channels;
}

}  // namespace shardline
