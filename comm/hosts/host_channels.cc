#include "comm/hosts/host_channels.h"

#include <algorithm>
#include <functional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "comm/collective/exchange.h"
#include "comm/hosts/checked_channel.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"

namespace shardline {
namespace {

class ShmMemory final : public SharedMemory {
 public:
  ShmMemory(std::shared_ptr<Connection> connection, Team& team)
      : connection_(std::move(connection)), team_(team) {}

  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override {
    const absl::StatusOr<Buffer> buffer = MapAndReserveShare(bytes, purpose);
    if (!buffer.ok()) return connection_->Fail(buffer.status());
    const std::string what = absl::StrCat("the allocation of ", purpose);
    const absl::Status met = team_.Barrier({kSideLane, what, connection_->timeout_s()});
    if (!met.ok()) return connection_->Fail(met);
    CollapseToHugePages(buffer->Slice(0, bytes));
    return buffer->Slice(0, bytes);
  }

 private:
  absl::StatusOr<Buffer> MapAndReserveShare(int64_t bytes, std::string_view purpose) {
    ShmFile& file = team_.file();
    const Topology& topology = team_.topology();
    const int64_t offset = file.size();
    SHARDLINE_ASSIGN_OR_RETURN(Buffer buffer, file.Append(bytes, purpose));
    const int64_t share = RoundUp(CeilDiv(bytes, topology.size()), kHugePageBytes);
    const int64_t begin = std::min(bytes, share * topology.rank());
    const int64_t length = std::min(share, bytes - begin);
    SHARDLINE_RETURN_IF_ERROR(file.Reserve(offset + begin, length, purpose));
    CollapseToHugePages(buffer.Slice(begin, length));
    return buffer;
  }

  const std::shared_ptr<Connection> connection_;
  Team& team_;
};

// Collective among the ranks of `whole`, which `control` spans. Each rank draws a tag, and a team
// takes that of its first rank.
absl::StatusOr<Team*> SplitTeam(Connection& connection, const Team& whole, Channel& control,
                                const std::vector<int>& colors, SubgroupUse use) {
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<int> ranks, AgreeOnSplit(control, colors, use));
  std::random_device source;
  const uint64_t own = std::uniform_int_distribution<uint64_t>(1, uint64_t{1} << 62)(source);
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<uint64_t> tags,
                             Exchange<uint64_t>(control, "the start of subgroups", {&own, 1}));
  return connection.FormTeam(whole.topology().Narrow(colors), tags[ranks.front()]);
}

absl::StatusOr<SubgroupChannels> OpenSubgroup(const std::shared_ptr<Connection>& connection,
                                              Team& team, SubgroupUse use) {
  SubgroupChannels channels;
  if (use != SubgroupUse::kReplicas) {
    SHARDLINE_ASSIGN_OR_RETURN(channels.gather, OpenChannel(connection, team, kGatherLane));
  }
  if (use != SubgroupUse::kGathers) {
    const Lane lane = use == SubgroupUse::kReplicas ? kReplicaLane : kReduceLane;
    SHARDLINE_ASSIGN_OR_RETURN(channels.reduce, OpenChannel(connection, team, lane));
  }
  const Topology& topology = team.topology();
  if (use == SubgroupUse::kShards && topology.hosts() == 1) {
    channels.shared_memory = std::make_unique<ShmMemory>(connection, team);
  }
  for (int host = 0; host < topology.hosts(); ++host)
    channels.hosts.push_back(topology.members(host));
  return channels;
}

// Replaces what spans the data ranks.
absl::Status OpenPart(const std::shared_ptr<Connection>& connection, Team& team,
                      HostChannels& channels) {
  SHARDLINE_ASSIGN_OR_RETURN(static_cast<SubgroupChannels&>(channels),
                             OpenSubgroup(connection, team, SubgroupUse::kShards));
  SHARDLINE_ASSIGN_OR_RETURN(channels.control, OpenChannel(connection, team, kControlLane));
  channels.split = [connection, &team](Channel& control, const std::vector<int>& colors,
                                       SubgroupUse use) -> absl::StatusOr<SubgroupChannels> {
    SHARDLINE_ASSIGN_OR_RETURN(Team* const narrow,
                               SplitTeam(*connection, team, control, colors, use));
    absl::StatusOr<SubgroupChannels> opened = OpenSubgroup(connection, *narrow, use);
    if (!opened.ok()) return connection->Fail(opened.status());
    return opened;
  };
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<HostChannels> OpenHostChannels(const std::shared_ptr<Connection>& connection) {
  HostChannels channels;
  SHARDLINE_RETURN_IF_ERROR(OpenPart(connection, connection->team(), channels));
  SHARDLINE_ASSIGN_OR_RETURN(channels.background, OpenChannel(connection, kBackgroundLane));
  channels.fail = std::bind_front(&Connection::Fail, connection);
  channels.status = std::bind_front(&Connection::status, connection);
  channels.share = [connection](const absl::Status& cause) {
    return connection->control_block().has_subgroups() ? connection->Fail(cause) : cause;
  };
  // It takes the lane of reductions, which a group whose work is on a device does not use.
  channels.note_stall = [connection, entry = int64_t{0}](std::string_view operation) mutable {
    if (!connection->control_block().has_subgroups()) return;
    Journal& journal = connection->journal();
    if (!operation.empty()) {
      if (entry == 0) entry = journal.Begin(kReduceLane, operation);
      journal.NoteWaitingElsewhere();
    } else if (entry != 0) {
      journal.End(kReduceLane, std::exchange(entry, 0), /*failed=*/false);
    }
  };
  return channels;
}

absl::Status NarrowToPart(const std::shared_ptr<Connection>& connection, int data_ranks,
                          HostChannels& channels) {
  const int ranks = connection->topology().size();
  if (data_ranks == 0 || data_ranks == ranks) return absl::OkStatus();
  if (data_ranks < 0 || ranks % data_ranks != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a mesh of ", ranks, " ranks cannot have parts of ", data_ranks, " data ranks"));
  }
  std::vector<int> parts(ranks);
  for (int rank = 0; rank < ranks; ++rank) parts[rank] = rank / data_ranks;
  SHARDLINE_ASSIGN_OR_RETURN(
      Team* const team,
      SplitTeam(*connection, connection->team(), *channels.control, parts, SubgroupUse::kShards));
  channels.everyone = std::move(channels.control);
  const absl::Status opened = OpenPart(connection, *team, channels);
  return opened.ok() ? opened : connection->Fail(opened);
}

}  // namespace shardline
