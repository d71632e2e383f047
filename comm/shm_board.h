#ifndef SHARDLINE_COMM_SHM_BOARD_H_
#define SHARDLINE_COMM_SHM_BOARD_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "comm/file_descriptor.h"
#include "comm/options.pb.h"
#include "core/buffer.h"

namespace shardline {

// Where the ranks of one host meet: barriers, and what each rank is doing, in shared memory.
// The first failure is posted here, so that every rank reports the same cause.
//
// The ranks must share a process id namespace. Each lane is for one thread at a time.
class ShmBoard {
 public:
  static constexpr int kLanes = 4;

  static int64_t Bytes(int ranks);

  // `memory` is the same Bytes() of zeros on every rank.
  ShmBoard(const ShmOptions& options, Buffer memory);
  ShmBoard(const ShmBoard&) = delete;
  ShmBoard& operator=(const ShmBoard&) = delete;
  ~ShmBoard();

  // Collective, and the first call.
  absl::Status Join();

  // Returns when every rank has made as many calls on `lane`. It spins briefly, then sleeps.
  absl::Status Barrier(int lane, std::string_view label);

  // Fails the group, unless it has failed already. Returns the first failure. Thread-safe.
  absl::Status Fail(const absl::Status& cause);

  int rank() const { return options_.rank(); }
  int size() const { return options_.size(); }

 private:
  struct Header;
  struct Member;

  Header& header() const;
  Member& member(int rank) const;
  absl::Status Failure() const;
  absl::Status Sleep(int lane, uint32_t count, std::string_view label);
  bool HasLeft(int rank) const;
  std::string Activity(int rank) const;

  const ShmOptions options_;
  const Buffer memory_;
  std::vector<FileDescriptor> processes_;  // A pidfd for each rank, where the kernel has them.
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_BOARD_H_
