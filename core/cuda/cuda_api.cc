#include "core/cuda/cuda_api.h"

#include "absl/strings/str_cat.h"
#include "core/base/shared_library.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::Status CudaApi::Check(CUresult result, std::string_view what) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  if (cuGetErrorString(result, &text) != CUDA_SUCCESS) text = "unknown error";
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("CUDA failed to ", what, ": ", text, " (error ", result, ")")};
}

absl::Status CudaApi::Within(CUcontext context, absl::FunctionRef<absl::Status()> body) const {
  SHARDLINE_RETURN_IF_ERROR(Check(cuCtxPushCurrent(context), "enter its context"));
  absl::Status status = body();
  CUcontext popped = nullptr;
  status.Update(Check(cuCtxPopCurrent(&popped), "leave its context"));
  return status;
}

absl::StatusOr<CudaApi> LoadCudaApi(const std::string& library) {
  const absl::StatusOr<SharedLibrary> driver = SharedLibrary::Open(library);
  if (!driver.ok()) {
    return absl::NotFoundError(
        absl::StrCat("NVIDIA's driver is not installed, or not in this container (",
                     driver.status().message(), ")"));
  }
  CudaApi api;
#define SHARDLINE_QUOTE(name) #name
#define SHARDLINE_BIND(name) \
  SHARDLINE_RETURN_IF_ERROR(driver->Bind(SHARDLINE_QUOTE(name), api.name));
  SHARDLINE_CUDA_FUNCTIONS(SHARDLINE_BIND)
#undef SHARDLINE_BIND
#undef SHARDLINE_QUOTE
  return api;
}

absl::StatusOr<CUdevice> FindGpu(const CudaApi& api, int ordinal) {
  const auto missing = [](const auto&... text) {
    return absl::FailedPreconditionError(absl::StrCat(text...));
  };
  int version = 0;
  SHARDLINE_RETURN_IF_ERROR(api.Check(api.cuDriverGetVersion(&version), "tell its version"));
  if (version / 1000 < CUDA_VERSION / 1000) {
    return missing("NVIDIA's driver supports CUDA ", version / 1000, ".", version % 1000 / 10,
                   ", and Shardline needs ", CUDA_VERSION / 1000, ".0 or later");
  }
  int count = 0;
  if (const CUresult started = api.cuInit(0); started != CUDA_ERROR_NO_DEVICE) {
    SHARDLINE_RETURN_IF_ERROR(api.Check(started, "start"));
    SHARDLINE_RETURN_IF_ERROR(api.Check(api.cuDeviceGetCount(&count), "count the GPUs"));
  }
  if (ordinal < 0 || ordinal >= count) {
    return missing("there is no GPU ", ordinal, ": this process sees ", count,
                   ". Check CUDA_VISIBLE_DEVICES, and start one rank for each GPU");
  }
  CUdevice device = 0;
  SHARDLINE_RETURN_IF_ERROR(api.Check(api.cuDeviceGet(&device, ordinal), "open the GPU"));
  int major = 0;
  SHARDLINE_RETURN_IF_ERROR(api.Check(
      api.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
      "describe the GPU"));
  if (major < 8) {
    return missing("GPU ", ordinal, " has compute capability ", major,
                   ".x, and Shardline needs 8.0 (Ampere) or later");
  }
  return device;
}

}  // namespace shardline
