#ifndef SHARDLINE_COMM_SHM_CONTROL_BLOCK_H_
#define SHARDLINE_COMM_SHM_CONTROL_BLOCK_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "comm/collective/lane.h"
#include "comm/collective/topology.h"
#include "comm/health/failure.h"
#include "comm/health/journal.h"
#include "core/base/file_descriptor.h"
#include "core/device/buffer.h"

namespace shardline {

// The signs of life of a host's members and their first failure, in shared memory.
//
// Every member reports the same failure, because only the first is kept:
// 1. A member that has a failure sets a flag. If it was set already, the member writes nothing.
// 2. Otherwise it writes the serialized Failure, and then its size.
// 3. A reader that finds a size can read the bytes, which never change again.
class ControlBlock {
 public:
  // How much shared memory a host of `members` needs.
  static int64_t Bytes(int members);

  // `memory` is the same Bytes() of zeros for every member. The rest must outlive the control
  // block.
  ControlBlock(const Topology& topology, Journal& journal, Buffer memory);
  ControlBlock(const ControlBlock&) = delete;
  ControlBlock& operator=(const ControlBlock&) = delete;
  ~ControlBlock();

  // Starts to watch the members' processes. Call it once all have passed a barrier.
  void WatchMembers();
  // Tells the others that this member will make no more calls.
  void Leave();

  // Notes that the ranks have subgroups, so that a rank may be held up by one that it cannot see.
  void NoteSubgroups() { has_subgroups_ = true; }
  bool has_subgroups() const { return has_subgroups_; }

  Journal& journal() const { return journal_; }
  int job_rank(int rank) const { return topology_.job_rank(rank); }

  // Fails the group, unless it has failed already. Returns the first failure. Thread-safe.
  //
  // Among subgroups, the ranks that `cause` names may only have been the next in a chain. So those
  // that have left give way to members that have died, and those that wait themselves to members
  // that do not.
  absl::Status Fail(const absl::Status& cause);
  // The first failure, or OK. Thread-safe.
  absl::Status status() const;

  // Whether the member at `index` has left or died. Thread-safe.
  bool IsGone(int index) const;
  // The same for a rank of this host.
  bool RankIsGone(int rank) const { return IsGone(topology_.member_of(rank)); }
  // Whether it is gone without having left.
  bool HasDied(int index) const;

  // How long a wait should spin: not at all if that takes a processor from another member.
  std::chrono::nanoseconds spin_time() const { return spin_time_; }

  // A failure of this rank's `wait`, with what this host knows of the `ranks` that caused it. Those
  // are numbers in the group, and the failure has their numbers in the job.
  Failure FailureOfWait(Failure::Kind kind, const Wait& wait,
                        std::span<const int> ranks = {}) const;
  // The same as an error, for one rank that is gone.
  absl::Status ExitOf(int rank, const Wait& wait) const {
    return ToStatus(FailureOfWait(Failure::EXIT, wait, {&rank, 1}));
  }

 private:
  struct Header;
  struct Member;

  Header& header() const;
  Member& member(int index) const;
  int size() const { return static_cast<int>(processes_.size()); }
  absl::Status TraceBack(const absl::Status& cause) const;
  RankState StateOfRank(int rank) const;

  const Topology& topology_;
  Journal& journal_;
  const Buffer memory_;
  std::vector<FileDescriptor> processes_;  // A pidfd for each member, where the kernel has them.
  std::chrono::nanoseconds spin_time_{0};
  std::atomic<bool> has_subgroups_ = false;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_CONTROL_BLOCK_H_
