#ifndef SHARDLINE_COMM_COLLECTIVE_GROUP_H_
#define SHARDLINE_COMM_COLLECTIVE_GROUP_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "comm/collective/channel.h"
#include "comm/collective/communicator.h"
#include "core/device/buffer.h"

namespace shardline {

// Memory that all ranks of a group can address.
class SharedMemory {
 public:
  virtual ~SharedMemory() = default;

  // Collective. Returns the same zeroed memory on every rank. It goes back to the system when
  // every rank has dropped the group and all its buffers.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) = 0;
};

// Device memory that gathers can reach without the transport's own staging buffers.
class SymmetricMemory {
 public:
  virtual ~SymmetricMemory() = default;

  // Collective. Returns uninitialised memory, which lives at least as long as the group. Where
  // it cannot be registered it still works, as ordinary memory.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) = 0;

  // Why the memory so far is not mapped by the peers, and what it is instead. Empty if it is.
  virtual std::string shortfall() const = 0;
};

// Fails a group on all ranks, for a cause that only this rank has seen. Any thread may call it.
// Returns the group's first failure, which the caller reports in place of its own: one fault often
// fails several threads, and every rank must give the same error.
using FailGroup = std::function<absl::Status(const absl::Status& cause)>;

// One rank's connections to the others. Gathers, reductions and control each have their own,
// so that none has to wait its turn behind another.
struct Group {
  std::unique_ptr<Communicator> gather;
  std::unique_ptr<Communicator> reduce;
  std::unique_ptr<Channel> control;
  std::unique_ptr<Channel> background;          // For a thread of its own, outside `one_order`.
  std::unique_ptr<SharedMemory> shared_memory;  // Null unless the ranks can share memory.
  std::unique_ptr<SymmetricMemory> symmetric_memory;  // Null unless it was asked for.
  FailGroup fail;

  // All ranks must launch on the three in one order, and not only on each. Collectives that wait
  // on a GPU can hold each other up.
  bool one_order = false;
  // The longest that work on a GPU may go without progress.
  absl::Duration timeout = absl::InfiniteDuration();
  // The ranks of each host in ascending order, if gradients should be summed within a host first.
  std::vector<std::vector<int>> hosts;
};

// The channels between the ranks' hosts, from which a group is made.
struct HostChannels {
  std::unique_ptr<Channel> gather;
  std::unique_ptr<Channel> reduce;
  std::unique_ptr<Channel> control;
  std::unique_ptr<Channel> background;
  std::unique_ptr<SharedMemory> shared_memory;  // May be null.
  FailGroup fail;
  // The first failure that this host has heard of, before the hosts agree on its cause. It does not
  // block.
  std::function<absl::Status()> status;
  std::vector<std::vector<int>> hosts;  // The ranks of each, in ascending order.
};

// A group for devices whose memory is the host's.
Group MakeHostGroup(HostChannels channels);

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_GROUP_H_
