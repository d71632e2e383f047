#ifndef SHARDLINE_CORE_CUDA_CUDA_STREAM_H_
#define SHARDLINE_CORE_CUDA_CUDA_STREAM_H_

#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "core/cuda/cuda_context.h"
#include "core/device/buffer.h"
#include "core/device/kernels.h"
#include "core/device/stream.h"

namespace shardline {

// A Stream on a GPU. Its errors are those of its context.
class CudaStream final : public Stream {
 public:
  // A stream of high priority that does not synchronise with the default stream.
  static absl::StatusOr<std::unique_ptr<CudaStream>> Create(std::shared_ptr<CudaContext> context);
  // One that stands for a stream of the caller's, at first `handle`.
  CudaStream(std::shared_ptr<CudaContext> context, CUstream handle);
  // Waits for its work. A stream of the caller's is not destroyed.
  ~CudaStream() override;

  // `stream` must come from a CUDA device.
  static CudaStream& From(Stream& stream) { return static_cast<CudaStream&>(stream); }

  void Enqueue(absl::AnyInvocable<absl::Status()> task) override;
  EventPtr Record() override;
  void Wait(EventPtr event) override;
  absl::Status status() const override { return context_->status(); }

  // The driver's stream, until the next MoveTo.
  CUstream handle() const { return handle_; }
  // Goes on in another of the caller's streams, after the work so far.
  void MoveTo(CUstream next);
  // Holds later work on another of the caller's streams back until the work so far is done.
  void Precede(CUstream other);

  // Device memory in which one kernel leaves results for the next, while this lock is held.
  absl::Mutex scratch_mutex;
  Buffer scratch ABSL_GUARDED_BY(scratch_mutex);

 private:
  void MakeWait(CUstream waiter, const Event& event);

  const std::shared_ptr<CudaContext> context_;
  std::atomic<CUstream> handle_;
  bool owned_ = false;
};

// Loads the kernels onto the GPU. They take CudaStreams with kScratchBytes of scratch memory.
absl::StatusOr<std::unique_ptr<Kernels>> MakeCudaKernels(std::shared_ptr<CudaContext> context);

}  // namespace shardline

#endif  // SHARDLINE_CORE_CUDA_CUDA_STREAM_H_
