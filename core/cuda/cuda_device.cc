#include "core/cuda/cuda_device.h"

#include <utility>

#include "absl/debugging/leak_check.h"
#include "absl/memory/memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/cuda/cuda_launches.h"
#include "core/cuda/cuda_pinning.h"

namespace shardline {

absl::StatusOr<std::unique_ptr<CudaDevice>> CudaDevice::Create(
    const CudaApi& api, int ordinal, CUstream stream, std::shared_ptr<Allocator> allocator) {
  auto device = absl::WrapUnique(new CudaDevice());
  SHARDLINE_ASSIGN_OR_RETURN(device->context_, CudaContext::Open(api, ordinal));
  device->allocator_ = allocator != nullptr ? std::move(allocator) : device->context_;
  SHARDLINE_ASSIGN_OR_RETURN(device->kernels_, MakeCudaKernels(device->context_));
  device->compute_ = std::make_shared<CudaStream>(device->context_, stream);
  SHARDLINE_RETURN_IF_ERROR(device->GiveScratch(*device->compute_));
  return device;
}

absl::Status CudaDevice::GiveScratch(CudaStream& stream) {
  const absl::MutexLock lock(&stream.scratch_mutex);
  SHARDLINE_ASSIGN_OR_RETURN(stream.scratch, Allocate(kScratchBytes, "the kernels' scratch"));
  stream.WaitFor(*compute_);
  return stream.status();
}

absl::StatusOr<std::unique_ptr<Stream>> CudaDevice::CreateStream() {
  SHARDLINE_ASSIGN_OR_RETURN(std::unique_ptr<CudaStream> stream, CudaStream::Create(context_));
  SHARDLINE_RETURN_IF_ERROR(GiveScratch(*stream));
  return stream;
}

absl::StatusOr<Buffer> CudaDevice::Allocate(int64_t bytes, std::string_view purpose) {
  SHARDLINE_ASSIGN_OR_RETURN(Buffer buffer, allocator_->Allocate(bytes, purpose));
  return Adopt(std::move(buffer));
}

Buffer CudaDevice::Adopt(Buffer buffer) {
  // The allocator will reuse it on `home`, which the compute stream may have left by then.
  return buffer.OnRelease([home = compute_->handle(), compute = std::weak_ptr(compute_),
                           weak = std::weak_ptr(context_)](const Buffer& memory) {
    if (const auto context = weak.lock(); context != nullptr && context->lost()) {
      absl::IgnoreLeak(new Buffer(memory));
    } else if (const auto stream = compute.lock()) {
      stream->Precede(home);
    }
  });
}

absl::StatusOr<Buffer> CudaDevice::AllocatePinned(int64_t bytes, std::string_view purpose) {
  return PinWhole(context_, bytes, purpose);
}

absl::StatusOr<Buffer> CudaDevice::AllocatePinnedSlabs(int64_t bytes, std::string_view purpose) {
  return PinInSlabs(context_, bytes, purpose);
}

}  // namespace shardline
