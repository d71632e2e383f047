#ifndef SHARDLINE_COMM_NCCL_NCCL_SESSION_H_
#define SHARDLINE_COMM_NCCL_NCCL_SESSION_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/call_once.h"
#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "comm/nccl/nccl_api.h"
#include "core/cuda/cuda_context.h"
#include "core/device/buffer.h"

namespace shardline {

// One rank's NCCL communicators, from their creation to their end. Thread-safe.
//
// NCCL's manual allows an abort only of a communicator that does not block, and only while no
// other thread is calling it. So each call returns at once under a lock, and is polled to its end.
class NcclSession : public std::enable_shared_from_this<NcclSession> {
 public:
  // Numbers the communicators in the order of their creation.
  using Index = size_t;

  // It starts without communicators, and must be owned by a shared_ptr. `exit_after` is as in
  // NcclOptions.
  NcclSession(const NcclApi& api, std::shared_ptr<CudaContext> context, absl::Duration exit_after)
      : api_(api), context_(std::move(context)), exit_after_(exit_after) {}

  const NcclApi& api() const { return api_; }

  // For a call that needs no communicator. `what` ends the sentence "NCCL failed in ...".
  absl::Status Call(std::string_view what, absl::FunctionRef<ncclResult_t()> call) const;

  // These return when NCCL has done its part on the host, or when the CUDA context has failed.
  absl::StatusOr<Index> Connect(const ncclUniqueId& id, int rank, int size);
  absl::Status Run(Index index, std::string_view what,
                   absl::FunctionRef<ncclResult_t(ncclComm_t)> call);

  // Memory that NCCL can register. It is freed after the communicators, which may refer to it.
  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose);

  // The first asynchronous error of a communicator. Does not block.
  absl::Status PollErrors();

  // Starts to end all collectives and to free the communicators. Does not block.
  void Abort();
  // The last call. Unless the context has failed, it first gives NCCL `grace` to send what it
  // still holds. If the abort takes much longer, it goes on in the background.
  void Close(absl::Duration grace);

  // For the result of a registration, which NCCL's own thread may write until the abort.
  ncclWindow_t window = nullptr;

 private:
  absl::Status Check(ncclResult_t result, std::string_view what) const;
  absl::Status Start(Index index, std::string_view what,
                     absl::FunctionRef<ncclResult_t(ncclComm_t&)> call);
  // Whether the last call has ended or failed, which `status` then tells.
  bool HasEnded(Index index, std::string_view what, absl::Status& status);
  absl::Status Finish(Index index, std::string_view what);
  ncclResult_t State(Index index) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  size_t count();
  void AbortAll();
  void ExitIfStuck();

  const NcclApi api_;
  const std::shared_ptr<CudaContext> context_;
  const absl::Duration exit_after_;
  absl::Mutex mutex_;
  std::deque<ncclComm_t> comms_ ABSL_GUARDED_BY(mutex_);
  std::vector<Buffer> memory_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;

  absl::once_flag abort_once_;
  std::thread aborter_;
  absl::Notification aborted_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_NCCL_NCCL_SESSION_H_
