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

// Ranks that exchange device data. Gathers and reductions each have a communicator of their own, so
// that neither has to wait its turn behind the other.
struct Subgroup {
  std::unique_ptr<Communicator> gather;
  std::unique_ptr<Communicator> reduce;
  std::unique_ptr<SharedMemory> shared_memory;        // Null unless the ranks can share memory.
  std::unique_ptr<SymmetricMemory> symmetric_memory;  // Null unless it was asked for.
  // The ranks of each host in ascending order. Empty if gradients must not be summed host by host.
  std::vector<std::vector<int>> hosts;
};

// What a subgroup needs. Its `gather` runs on the stream of the group's, and so does its `reduce`
// unless it is for replicas. All of those run on a third stream.
enum class SubgroupUse : uint8_t {
  kShards,    // All that a Subgroup has.
  kGathers,   // Only `gather`.
  kReplicas,  // Only `reduce`.
};

// One rank's connections to the others. The group is the data ranks of one part of a model, which
// are all ranks unless there is tensor or pipeline parallelism.
struct Group : Subgroup {
  // The ranks of all parts.
  Channel& all() const { return everyone != nullptr ? *everyone : *control; }

  std::unique_ptr<Channel> control;
  std::unique_ptr<Channel> everyone;    // Null if there is one part.
  std::unique_ptr<Channel> background;  // Of all parts. For a thread, outside `one_order`.
  FailGroup fail;
  // Collective. `colors` has a number for each rank of the group. Returns the ranks that have this
  // rank's, in their order. They fail together with the group. There may be any number of splits.
  // On the CPU each takes a file descriptor, and on GPUs NCCL's memory for its communicators.
  std::function<absl::StatusOr<Subgroup>(const std::vector<int>& colors, SubgroupUse use)> split;

  // All ranks must launch on `control` and on all communicators in one order, and not only on each.
  // Collectives that wait on a GPU can hold each other up.
  bool one_order = false;
  // The longest that work on a GPU may go without progress.
  absl::Duration timeout = absl::InfiniteDuration();
};

// What a Subgroup has on the host.
struct SubgroupChannels {
  std::unique_ptr<Channel> gather;
  std::unique_ptr<Channel> reduce;
  std::unique_ptr<SharedMemory> shared_memory;  // May be null.
  std::vector<std::vector<int>> hosts;          // The ranks of each, in ascending order.
};

// The channels between the ranks' hosts, from which a group is made.
struct HostChannels : SubgroupChannels {
  std::unique_ptr<Channel> control;
  std::unique_ptr<Channel> everyone;
  std::unique_ptr<Channel> background;
  // As in Group. The ranks agree on it through `control`.
  std::function<absl::StatusOr<SubgroupChannels>(Channel& control, const std::vector<int>& colors,
                                                 SubgroupUse use)>
      split;
  FailGroup fail;
  // The first failure that this host has heard of, before the hosts agree on its cause. It does not
  // block.
  std::function<absl::Status()> status;

  // For a watchdog. Among subgroups, a rank may be held up by ranks that the watchdog does not see,
  // and hold up others. Without subgroups, these do nothing.

  // As `fail`.
  FailGroup share;
  // Says about once a second which operation on the device makes no progress, or that none does.
  std::function<void(std::string_view operation)> note_stall;
};

// Collective. The first step of a split: checks that all ranks have the same arguments, and returns
// the ranks that have this rank's color.
absl::StatusOr<std::vector<int>> AgreeOnSplit(Channel& control, const std::vector<int>& colors,
                                              SubgroupUse use);

// A group for devices whose memory is the host's. A mismatch among some of the ranks fails all.
Group MakeHostGroup(HostChannels channels);

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_GROUP_H_
