#ifndef SHARDLINE_CORE_CUDA_CUDA_KERNELS_H_
#define SHARDLINE_CORE_CUDA_CUDA_KERNELS_H_

#include <memory>

#include "absl/status/statusor.h"
#include "core/cuda/cuda_context.h"
#include "core/device/kernels.h"

namespace shardline {

// Loads the kernels onto the GPU. They take CudaStreams with kScratchBytes of scratch memory.
absl::StatusOr<std::unique_ptr<Kernels>> MakeCudaKernels(std::shared_ptr<CudaContext> context);

}  // namespace shardline

#endif  // SHARDLINE_CORE_CUDA_CUDA_KERNELS_H_
