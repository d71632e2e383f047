#ifndef SHARDLINE_COMM_SHM_SHM_BOARD_H_
#define SHARDLINE_COMM_SHM_SHM_BOARD_H_

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "comm/collective/lane.h"
#include "comm/collective/topology.h"
#include "comm/health/journal.h"
#include "core/base/file_descriptor.h"
#include "core/device/buffer.h"

namespace shardline {

// Where the members of one host meet: barriers and signs of life, in shared memory. The first
// failure is posted here, so that every member reports the same cause.
class ShmBoard {
 public:
  static int64_t Bytes(int members);

  // `memory` is the same Bytes() of zeros for every member. The rest must outlive the board.
  ShmBoard(const Topology& topology, Journal& journal, Buffer memory);
  ShmBoard(const ShmBoard&) = delete;
  ShmBoard& operator=(const ShmBoard&) = delete;
  ~ShmBoard();

  // Collective, and the first call.
  absl::Status Join(double timeout_s);
  // Tells the others that this member will make no more calls.
  void Leave();

  // Returns when every member has made as many calls on the lane. It spins briefly, then sleeps.
  absl::Status Barrier(const Wait& wait);

  // Fails the group, unless it has failed already. Returns the first failure. Thread-safe.
  absl::Status Fail(const absl::Status& cause);
  absl::Status status() const;

  // Whether the member at `index` has left or died. Thread-safe.
  bool IsGone(int index) const;
  bool HasDied(int index) const;

  // How long a wait should spin: not at all if that takes a processor from another member.
  std::chrono::nanoseconds spin_time() const { return spin_time_; }

  // Parts of errors.
  std::string DescribeAbsence(int rank) const;
  std::string DescribeExit(int rank, const Wait& wait) const;
  std::string DescribeDelay(const Wait& wait) const;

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

#endif  // SHARDLINE_COMM_SHM_SHM_BOARD_H_
