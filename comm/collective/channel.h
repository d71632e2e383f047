#ifndef SHARDLINE_COMM_COLLECTIVE_CHANNEL_H_
#define SHARDLINE_COMM_COLLECTIVE_CHANNEL_H_

#include "absl/status/status.h"
#include "comm/collective/collective.h"

namespace shardline {

// An ordered sequence of blocking collectives on host memory. Channels are independent: a rank
// that waits in one does not hold up another. One thread at a time may call Run.
class Channel {
 public:
  virtual ~Channel() = default;

  // This rank's number in the group, and how many ranks that has.
  virtual int rank() const = 0;
  virtual int size() const = 0;
  // The number in the whole job of the group's `rank`. Errors call ranks by that number.
  virtual int job_rank(int rank) const = 0;

  // Returns when this rank's part is done and its buffers are free again. If ranks disagree, die
  // or miss the deadline, it returns an error that names them, as do all later calls.
  virtual absl::Status Run(const Collective& collective) = 0;

  // Makes a Run that is waiting, and all later ones, fail. Any thread may call it.
  virtual void Abort() = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_CHANNEL_H_
