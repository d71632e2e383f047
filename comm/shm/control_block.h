#ifndef SHARDLINE_COMM_SHM_CONTROL_BLOCK_H_
#define SHARDLINE_COMM_SHM_CONTROL_BLOCK_H_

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

// The barriers of a host's members, their signs of life and their first failure, in shared memory.
//
// A barrier has two counts for each lane, which only grow, so that nothing needs to be reset:
// 1. A member adds one to the count of all arrivals, and then one to its own.
// 2. Its n-th barrier is complete when the first count reaches n times the members. The member that
//    completes it wakes the others.
// 3. Between its naps, a member that waits looks for a failure, for members that are gone and at
//    the deadline. The members' own counts then say who has not arrived.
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

  // Collective, and the first call. Waits for all members, and starts to watch their processes.
  absl::Status Join(double timeout_s);
  // Tells the others that this member will make no more calls.
  void Leave();

  // Returns when every member has made as many calls on the lane. It spins briefly, then sleeps.
  absl::Status Barrier(const Wait& wait);

  // Fails the group, unless it has failed already. Returns the first failure. Thread-safe.
  absl::Status Fail(const absl::Status& cause);
  // The first failure, or OK. Thread-safe.
  absl::Status status() const;

  // Whether the member at `index` has left or died. Thread-safe.
  bool IsGone(int index) const;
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
  absl::Status Inspect(const Wait& wait, uint32_t count, bool late) const;

  const Topology& topology_;
  Journal& journal_;
  const Buffer memory_;
  std::vector<FileDescriptor> processes_;  // A pidfd for each member, where the kernel has them.
  std::chrono::nanoseconds spin_time_{0};
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_CONTROL_BLOCK_H_
