#ifndef SHARDLINE_COMM_COLLECTIVE_GROUP_H_
#define SHARDLINE_COMM_COLLECTIVE_GROUP_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "comm/collective/channel.h"
#include "comm/collective/communicator.h"
#include "comm/collective/shared_memory.h"
#include "comm/collective/symmetric_memory.h"

namespace shardline {

// Fails a group on all ranks, for a cause that only this rank has seen. Any thread may call it.
using FailGroup = std::function<void(const absl::Status& cause)>;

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
};

// The channels between the ranks' hosts, from which a group is made.
struct HostChannels {
  std::unique_ptr<Channel> gather;
  std::unique_ptr<Channel> reduce;
  std::unique_ptr<Channel> control;
  std::unique_ptr<Channel> background;
  std::unique_ptr<SharedMemory> shared_memory;  // May be null.
  FailGroup fail;
};

// A group for devices whose memory is the host's.
Group MakeHostGroup(HostChannels channels);

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_GROUP_H_
