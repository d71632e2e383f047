#ifndef SHARDLINE_COMM_SHM_TEAM_H_
#define SHARDLINE_COMM_SHM_TEAM_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "comm/collective/lane.h"
#include "comm/collective/topology.h"
#include "comm/shm/control_block.h"
#include "comm/shm/shm_file.h"

namespace shardline {

// All ranks of a connection, or those of a subgroup. Its members on a host have a file of shared
// memory and barriers to themselves, so they wait for no other rank. Failures are the connection's.
//
// A barrier has two counts for each lane, which only grow, so that nothing needs to be reset:
// 1. A member adds one to the count of all arrivals, and then one to its own.
// 2. Its n-th barrier is complete when the first count reaches n times the members. The member that
//    completes it wakes the others.
// 3. Between its naps, a member that waits looks for a failure, for members that are gone and at
//    the deadline. The members' own counts then say who has not arrived.
class Team {
 public:
  // The tag of the team of all ranks.
  static constexpr uint64_t kAllRanks = 0;

  // Collective among the members, who all give the same `file`. `tag` is the same on all of the
  // team's ranks, and differs from those of their other teams. The control block must outlive it.
  static absl::StatusOr<std::unique_ptr<Team>> Join(ControlBlock& control_block, Topology topology,
                                                    uint64_t tag, ShmFile file, double timeout_s);

  const Topology& topology() const { return topology_; }
  uint64_t tag() const { return tag_; }
  ShmFile& file() { return file_; }

  // How far this rank has come on the lane's channel. Any thread may read it.
  struct Progress {
    std::atomic<bool> is_open;
    std::atomic<int64_t> begun;
    std::atomic<int64_t> ended;
  };
  Progress& progress(Lane lane) { return progress_[lane]; }

  // Returns when every member has made as many calls on the lane. It spins briefly, then sleeps.
  absl::Status Barrier(const Wait& wait);

 private:
  Team(ControlBlock& control_block, Topology topology, uint64_t tag, ShmFile file, Buffer counts);
  absl::Status Inspect(const Wait& wait, uint32_t count, bool late) const;

  ControlBlock& control_block_;
  const Topology topology_;
  const uint64_t tag_;
  ShmFile file_;
  const Buffer counts_;  // Those of all members, and then each member's own.
  std::array<Progress, kLanes> progress_ = {};
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_TEAM_H_
