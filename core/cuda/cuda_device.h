#ifndef SHARDLINE_CORE_CUDA_CUDA_DEVICE_H_
#define SHARDLINE_CORE_CUDA_CUDA_DEVICE_H_

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "core/cuda/cuda_context.h"
#include "core/cuda/cuda_stream.h"
#include "core/device/allocator.h"
#include "core/device/device.h"

namespace shardline {

// One NVIDIA GPU as a Device.
class CudaDevice final : public Device {
 public:
  // The compute stream starts as the caller's `stream`; null is CUDA's default stream.
  //
  // `allocator` serves that stream, and later the one last passed to Join. It may reuse freed
  // memory at once for work on the stream that it was allocated for, as torch's does. If it is
  // null, memory comes from the driver.
  static absl::StatusOr<std::unique_ptr<CudaDevice>> Create(
      const CudaApi& api, int ordinal, CUstream stream = nullptr,
      std::shared_ptr<Allocator> allocator = nullptr);

  // Says that the caller's computation goes on in `stream`, and orders that after the compute
  // stream's work so far. Every stream that was joined must outlive the device.
  void Join(CUstream stream) { compute_->MoveTo(stream); }

  // The context that all its streams share, and with it their first error.
  const std::shared_ptr<CudaContext>& context() const { return context_; }

  bool is_host() const override { return false; }
  std::optional<int> numa_node() const override { return context_->numa_node(); }
  Stream& compute_stream() override { return *compute_; }
  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override;
  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override;
  Buffer Adopt(Buffer buffer) override;
  absl::StatusOr<Buffer> AllocatePinned(int64_t bytes, std::string_view purpose) override;
  absl::StatusOr<Buffer> AllocatePinnedSlabs(int64_t bytes, std::string_view purpose) override;
  Kernels& kernels() override { return *kernels_; }

 private:
  CudaDevice() = default;

  absl::Status GiveScratch(CudaStream& stream);

  std::shared_ptr<CudaContext> context_;
  std::shared_ptr<Allocator> allocator_;
  std::unique_ptr<Kernels> kernels_;
  std::shared_ptr<CudaStream> compute_;  // Last, so that its work ends before the rest goes.
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_CUDA_CUDA_DEVICE_H_
