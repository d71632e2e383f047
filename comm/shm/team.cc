#include "comm/shm/team.h"

#include <array>
#include <utility>
#include <vector>

#include "comm/health/deadline.h"
#include "comm/shm/shm_counter.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

using Arrivals = std::array<ShmCounter, kLanes>;

}  // namespace

absl::StatusOr<std::unique_ptr<Team>> Team::Join(ControlBlock& control_block, Topology topology,
                                                 uint64_t tag, ShmFile file, double timeout_s) {
  const int64_t bytes = (std::ssize(topology.members()) + 1) * int64_t{sizeof(Arrivals)};
  SHARDLINE_ASSIGN_OR_RETURN(Buffer counts, file.Append(bytes, "barriers"));
  std::unique_ptr<Team> team(
      new Team(control_block, std::move(topology), tag, std::move(file), std::move(counts)));
  SHARDLINE_RETURN_IF_ERROR(team->Barrier({kSideLane, "the start", timeout_s}));
  return team;
}

Team::Team(ControlBlock& control_block, Topology topology, uint64_t tag, ShmFile file,
           Buffer counts)
    : control_block_(control_block),
      topology_(std::move(topology)),
      tag_(tag),
      file_(std::move(file)),
      counts_(std::move(counts)) {}

absl::Status Team::Barrier(const Wait& wait) {
  SHARDLINE_RETURN_IF_ERROR(control_block_.status());
  ShmCounter& all = counts_.as<Arrivals>()[0][wait.lane];
  ShmCounter& own = counts_.as<Arrivals>()[1 + topology_.member()][wait.lane];
  const uint32_t count = own.value() + 1;
  const uint32_t complete = count * static_cast<uint32_t>(topology_.members().size());
  const bool last = all.Add(1) == complete;
  own.Add(1);  // Second, so that a member that is stopped in between counts as absent.
  if (last) {
    all.Wake();
    return absl::OkStatus();
  }
  if (all.Spin(complete, control_block_.spin_time())) return absl::OkStatus();
  for (Deadline deadline(control_block_.journal(), wait.timeout_s); !all.Nap(complete);) {
    const bool late = deadline.HasPassed();
    absl::Status failure = control_block_.status();
    if (failure.ok()) failure = Inspect(wait, count, late);
    // A member may have arrived and left meanwhile.
    if (!failure.ok() && !all.Reached(complete)) return control_block_.Fail(failure);
  }
  return absl::OkStatus();
}

absl::Status Team::Inspect(const Wait& wait, uint32_t count, bool late) const {
  std::vector<int> gone;
  std::vector<int> absent;
  for (const int member : topology_.members()) {
    const int rank = topology_.connection_rank(member);
    if (control_block_.RankIsGone(rank)) {
      gone.push_back(rank);
    } else if (!counts_.as<Arrivals>()[1 + topology_.member_of(member)][wait.lane].Reached(count)) {
      absent.push_back(rank);
    }
  }
  if (!gone.empty() && (!wait.for_all || absent.empty())) {
    return ToStatus(control_block_.FailureOfWait(Failure::EXIT, wait, gone));
  }
  if (!late) return absl::OkStatus();
  Failure timeout = control_block_.FailureOfWait(Failure::TIMEOUT, wait, absent);
  for (const int rank : gone) timeout.add_exited(control_block_.job_rank(rank));
  return ToStatus(timeout);
}

}  // namespace shardline
