#include "comm/shm/connection.h"

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "comm/shm/shm_rendezvous.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

absl::Status Validate(const ConnectionOptions& options) {
  if (options.rank() < 0 || options.rank() >= options.size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no rank ", options.rank(), " among ", options.size()));
  }
  if (options.name().empty() || options.name().size() > 90) {
    return absl::InvalidArgumentError("a group's name must have 1 to 90 bytes");
  }
  if (!(options.timeout_s() > 0)) return absl::InvalidArgumentError("timeout_s must be positive");
  if (options.slot_bytes() < 0) return absl::InvalidArgumentError("slot_bytes is negative");
  for (const int count : {options.hosts_size(), options.job_ranks_size()}) {
    if (count != 0 && count != options.size()) {
      return absl::InvalidArgumentError("hosts and job_ranks need an entry for each rank, or none");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Create(const ConnectionOptions& options,
                                                               std::unique_ptr<Network> network) {
  SHARDLINE_RETURN_IF_ERROR(Validate(options));
  const Topology topology(options);
  if ((topology.hosts() > 1) != (network != nullptr)) {
    return absl::InvalidArgumentError(
        "a group needs a network if and only if it has several hosts");
  }
  const int members = static_cast<int>(topology.members().size());
  SHARDLINE_ASSIGN_OR_RETURN(FileDescriptor descriptor,
                             ShareMemoryFile(options.name(), topology, options.timeout_s(),
                                             [] { return absl::OkStatus(); }));
  ShmFile file(std::move(descriptor));
  SHARDLINE_ASSIGN_OR_RETURN(Buffer journal, file.Append(Journal::Bytes(members), "the journal"));
  SHARDLINE_ASSIGN_OR_RETURN(Buffer control_block,
                             file.Append(ControlBlock::Bytes(members), "failures"));
  std::shared_ptr<Connection> connection(
      new Connection(options, std::move(network), std::move(journal), std::move(control_block)));
  SHARDLINE_ASSIGN_OR_RETURN(connection->team_,
                             Team::Join(connection->control_block_, topology, Team::kAllRanks,
                                        std::move(file), options.timeout_s()));
  connection->control_block_.WatchMembers();
  return connection;
}

Connection::Connection(const ConnectionOptions& options, std::unique_ptr<Network> network,
                       Buffer journal, Buffer control_block)
    : topology_(options),
      slot_bytes_(options.slot_bytes() > 0 ? options.slot_bytes() : 2 * kMiB),
      network_(std::move(network)),
      journal_(topology_.member(), std::move(journal)),
      control_block_(topology_, journal_, std::move(control_block)),
      timeout_s_(options.timeout_s()) {}

absl::StatusOr<Team*> Connection::FormTeam(Topology topology, uint64_t tag) {
  control_block_.NoteSubgroups();
  const Wait wait = {kSideLane, "the start of a subgroup", timeout_s()};
  const auto check = [&] {
    for (const int member : topology.members()) {
      const int rank = topology.connection_rank(member);
      if (control_block_.RankIsGone(rank)) return control_block_.ExitOf(rank, wait);
    }
    return status();
  };
  const std::string name = absl::StrCat("team-", tag, "-", topology.host());
  absl::StatusOr<FileDescriptor> file = ShareMemoryFile(name, topology, wait.timeout_s, check);
  if (!file.ok()) return Fail(file.status());
  absl::StatusOr<std::unique_ptr<Team>> team = Team::Join(
      control_block_, std::move(topology), tag, ShmFile(*std::move(file)), wait.timeout_s);
  if (!team.ok()) return Fail(team.status());
  const absl::MutexLock lock(&mutex_);
  return formed_.emplace_back(*std::move(team)).get();
}

std::vector<Team*> Connection::teams() const {
  std::vector<Team*> teams = {team_.get()};
  const absl::MutexLock lock(&mutex_);
  for (const std::unique_ptr<Team>& team : formed_) teams.push_back(team.get());
  return teams;
}

absl::Status Connection::Fail(const absl::Status& cause) {
  absl::call_once(explained_, [&] {
    failure_ = control_block_.Fail(cause);
    if (network_ == nullptr || closed_) return;
    // In this order, so that a rank that sees the connection close finds the reason.
    failure_ = network_->Explain(failure_);
    network_->Disconnect();
  });
  return failure_;
}

void Connection::Abort() {
  const int rank = topology_.job_rank(topology_.rank());
  control_block_.Fail(ToStatus(MakeFailure(Failure::EXIT, rank))).IgnoreError();
  Close();
}

absl::Status Connection::LossOf(int rank, const Wait& wait) const {
  const absl::Status obstacle =
      network_ == nullptr ? absl::OkStatus() : network_->Obstacle(CarrierOf(wait.lane), rank);
  if (obstacle.ok()) return control_block_.ExitOf(rank, wait);
  return OnRank(
      topology_.job_rank(topology_.rank()),
      absl::UnavailableError(absl::StrCat("no connection to rank ", topology_.job_rank(rank),
                                          " could be made: ", obstacle.message())));
}

void Connection::Close() {
  if (closed_.exchange(true)) return;
  control_block_.Leave();
  if (network_ != nullptr) network_->Disconnect();
}

}  // namespace shardline
