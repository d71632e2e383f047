#ifndef SHARDLINE_CORE_CUDA_CUDA_API_H_
#define SHARDLINE_CORE_CUDA_CUDA_API_H_

#include <cuda.h>

#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

// cuda.h turns some of these names into versioned ones, such as cuMemAlloc_v2.
#define SHARDLINE_CUDA_FUNCTIONS(X) \
  X(cuInit)                         \
  X(cuDriverGetVersion)             \
  X(cuGetErrorString)               \
  X(cuDeviceGetCount)               \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuDevicePrimaryCtxRelease)      \
  X(cuCtxPushCurrent)               \
  X(cuCtxPopCurrent)                \
  X(cuCtxSynchronize)               \
  X(cuCtxGetStreamPriorityRange)    \
  X(cuModuleLoadData)               \
  X(cuModuleUnload)                 \
  X(cuModuleGetFunction)            \
  X(cuLaunchKernel)                 \
  X(cuLaunchHostFunc)               \
  X(cuStreamCreateWithPriority)     \
  X(cuStreamDestroy)                \
  X(cuStreamWaitEvent)              \
  X(cuEventCreate)                  \
  X(cuEventDestroy)                 \
  X(cuEventRecord)                  \
  X(cuEventQuery)                   \
  X(cuMemAlloc)                     \
  X(cuMemFree)                      \
  X(cuMemHostAlloc)                 \
  X(cuMemFreeHost)                  \
  X(cuMemHostRegister)              \
  X(cuMemHostUnregister)            \
  X(cuMemcpyAsync)                  \
  X(cuMemsetD8Async)

namespace shardline {

// The part of NVIDIA's driver that Shardline calls. Tests inject their own.
struct CudaApi {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name.
#define SHARDLINE_FIELD(name) decltype(&::name) name = nullptr;
  SHARDLINE_CUDA_FUNCTIONS(SHARDLINE_FIELD)
#undef SHARDLINE_FIELD

  // `what` ends the sentence "CUDA failed to ...".
  absl::Status Check(CUresult result, std::string_view what) const;
  // Runs `body` with `context` current, and restores the thread's own after it.
  absl::Status Within(CUcontext context, absl::FunctionRef<absl::Status()> body) const;
};

// Loads the driver and binds its functions. The code is kNotFound if `library` cannot be loaded.
absl::StatusOr<CudaApi> LoadCudaApi(const std::string& library = "libcuda.so.1");

// Fails with what is missing unless the kernels can run on GPU `ordinal`.
absl::StatusOr<CUdevice> FindGpu(const CudaApi& api, int ordinal);

}  // namespace shardline

#endif  // SHARDLINE_CORE_CUDA_CUDA_API_H_
