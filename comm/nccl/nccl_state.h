#ifndef SHARDLINE_COMM_NCCL_NCCL_STATE_H_
#define SHARDLINE_COMM_NCCL_NCCL_STATE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "comm/collective/group.h"
#include "comm/collective/options.pb.h"
#include "comm/health/watchdog.h"
#include "comm/nccl/nccl_session.h"

namespace shardline {

// What a group on NCCL and its subgroups share. Their calls go in one log, so all ranks of the
// group must make the same calls, each in its own subgroup.
class NcclState {
 public:
  // Takes the control channel, and the gather channel for the watchdog.
  NcclState(const NcclApi& api, const std::shared_ptr<CudaContext>& context, HostChannels& channels,
            const NcclOptions& options);
  ~NcclState();

  // Runs call(history) under the watchdog.
  absl::Status Watch(const std::string& description,
                     absl::FunctionRef<absl::Status(uint64_t)> call) const;
  // Queues what `launch` adds to a communicator on `stream`. A failure reaches the stream through
  // the watchdog.
  void Launch(NcclSession::Index index, Stream& stream, const std::string& description,
              absl::FunctionRef<ncclResult_t(ncclComm_t)> launch);

  const std::shared_ptr<NcclSession> session;
  const std::unique_ptr<Channel> control;
  std::unique_ptr<Watchdog> watchdog;
  // Whether NCCL orders the launches of different communicators. Its manual promises that their
  // kernels do not hold each other up only then, or if they run one after the other. So without it
  // Launch makes them take turns, as NCCL does with the collectives of one communicator.
  bool may_overlap = false;

 private:
  absl::Mutex mutex_;
  // The last launch.
  NcclSession::Index last_index_ ABSL_GUARDED_BY(mutex_) = 0;
  EventPtr last_done_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_NCCL_NCCL_STATE_H_
