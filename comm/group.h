#ifndef SHARDLINE_COMM_GROUP_H_
#define SHARDLINE_COMM_GROUP_H_

#include <memory>

#include "comm/channel.h"
#include "comm/communicator.h"
#include "comm/shared_memory.h"

namespace shardline {

// One rank's connections to the others. Gathers, reductions and control each have their own,
// so that none has to wait its turn behind another.
struct Group {
  std::unique_ptr<Communicator> gather;
  std::unique_ptr<Communicator> reduce;
  std::unique_ptr<Channel> control;
  std::unique_ptr<SharedMemory> shared_memory;  // Null unless the ranks can share memory.
};

// A group for devices whose memory is the host's, with every collective checked.
Group MakeHostGroup(std::unique_ptr<Channel> gather, std::unique_ptr<Channel> reduce,
                    std::unique_ptr<Channel> control);

}  // namespace shardline

#endif  // SHARDLINE_COMM_GROUP_H_
