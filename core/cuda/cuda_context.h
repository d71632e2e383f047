#ifndef SHARDLINE_CORE_CUDA_CUDA_CONTEXT_H_
#define SHARDLINE_CORE_CUDA_CUDA_CONTEXT_H_

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "core/cuda/cuda_api.h"
#include "core/device/allocator.h"
#include "core/device/buffer.h"

namespace shardline {

// A hold on a GPU's primary context, which torch and NCCL use too, and the first error of the
// device that is built on it. Events and buffers keep it alive. Thread-safe.
//
// A GPU whose work has not ended ten seconds after a failure is *lost*: some kernel is stuck that
// no abort reaches. Nothing waits for it again, and whatever its work may still touch is leaked.
class CudaContext final : public Allocator, public std::enable_shared_from_this<CudaContext> {
 public:
  // Retains the primary context of GPU `ordinal`, without making it current. It fails if FindGpu
  // does, or if the driver refuses.
  static absl::StatusOr<std::shared_ptr<CudaContext>> Open(const CudaApi& api, int ordinal);
  ~CudaContext() override;

  const CudaApi& api() const { return api_; }
  // As in Device.
  std::optional<int> numa_node() const { return numa_node_; }

  // Runs `body` with the context current, and restores the thread's own after it.
  absl::Status Within(absl::FunctionRef<absl::Status()> body) const;
  // The same for one call of the driver. `what` is for CudaApi::Check.
  absl::Status Call(std::string_view what, absl::FunctionRef<CUresult(const CudaApi&)> call) const;

  // Call for work on a stream: it is dropped after a failure, and its own error is a failure.
  void Queue(std::string_view what, absl::FunctionRef<CUresult(const CudaApi&)> call);

  // Keeps the first error. Makes no call of the driver.
  void Fail(const absl::Status& cause);
  // The first error so far. Makes no call of the driver.
  absl::Status status() const;
  // Nonzero after a failure, where kernels that are already queued can read it.
  const int32_t* failed() const { return failed_; }

  // Polls `done`, which may call the driver, until that is true or the context has failed. The
  // driver's own waits could not be ended. It calls the thread's WaitHook.
  void Await(absl::FunctionRef<bool()> done);
  // After a failure, gives `done` time to become true as aborted collectives leave the GPU.
  void Drain(absl::FunctionRef<bool()> done);
  bool lost() const { return lost_; }

  // For a call that frees something, and so waits for all work on the GPU, the caller's included.
  // If it takes long it goes on in the background, so `call` must own what it uses and must not
  // refer to this object. It is leaked if the GPU is lost, or in a forked child.
  void Release(absl::AnyInvocable<absl::Status(const CudaApi&)> call);

  // Events are reused and not destroyed, since that can block while a collective is stuck, and a
  // watchdog must not. TakeEvent returns null after an error.
  CUevent TakeEvent();
  // Keeps an event from TakeEvent for reuse. The caller must not use it again.
  void ReturnEvent(CUevent event);

  // The driver's own memory. Freeing it waits for the whole GPU.
  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override;

 private:
  CudaContext(const CudaApi& api, CUdevice device, CUcontext context)
      : api_(api), device_(device), context_(context) {}

  struct Errand;

  // Runs `work` on a thread of its own, after all earlier work. Returns its result, or nothing if
  // it is still going on.
  std::optional<absl::Status> RunAside(absl::AnyInvocable<absl::Status()> work);
  void Lose();

  const pid_t pid_ = getpid();
  const CudaApi api_;
  const CUdevice device_;
  CUcontext context_;
  std::optional<int> numa_node_;
  int32_t* failed_ = nullptr;
  std::atomic<bool> lost_ = false;
  mutable absl::Mutex mutex_;
  std::shared_ptr<Errand> last_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Errand> late_ ABSL_GUARDED_BY(mutex_);  // The last that was left to go on.
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::vector<CUevent> spare_events_ ABSL_GUARDED_BY(mutex_);
};

// The same address, in the type that the driver takes.
inline CUdeviceptr DevicePointer(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

}  // namespace shardline

#endif  // SHARDLINE_CORE_CUDA_CUDA_CONTEXT_H_
