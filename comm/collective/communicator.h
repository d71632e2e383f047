#ifndef SHARDLINE_COMM_COLLECTIVE_COMMUNICATOR_H_
#define SHARDLINE_COMM_COLLECTIVE_COMMUNICATOR_H_

#include <utility>
#include <vector>

#include "comm/collective/collective.h"
#include "core/device/stream.h"

namespace shardline {

// Collectives on device memory, queued on a stream. All ranks must launch the same ones in the
// same order, and a communicator must be used with one stream only.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // This rank's number in the group, and how many ranks that has.
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // The buffers and the communicator must live until the stream has done the work. If ranks
  // disagree, die or miss the deadline, the stream fails with an error that names them.
  //
  // The collectives of one call may run at once, so none may touch what another writes.
  virtual void LaunchTogether(Stream& stream, std::vector<Collective> collectives) = 0;
  void Launch(Stream& stream, Collective collective) {
    LaunchTogether(stream, {std::move(collective)});
  }

  // Makes launched and later collectives fail instead of wait. Any thread may call it.
  virtual void Abort() = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_COLLECTIVE_COMMUNICATOR_H_
