#include "core/cuda/cuda_context.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<std::shared_ptr<CudaContext>> CudaContext::Open(const CudaApi& api, int ordinal) {
  SHARDLINE_ASSIGN_OR_RETURN(const CUdevice device, FindGpu(api, ordinal));
  CUcontext primary = nullptr;
  SHARDLINE_RETURN_IF_ERROR(
      api.Check(api.cuDevicePrimaryCtxRetain(&primary, device), "create a context"));
  std::shared_ptr<CudaContext> context(new CudaContext(api, device, primary));
  // Drivers before that of CUDA 12.2 do not know the attribute, and a host without NUMA gives -1.
  int node = -1;
  const CUresult known = api.cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
  if (known == CUDA_SUCCESS && node >= 0) context->numa_node_ = node;
  SHARDLINE_ASSIGN_OR_RETURN(void* flag, context->Pin(sizeof(int32_t), "the failure flag"));
  context->failed_ = new (flag) int32_t(0);
  return context;
}

CudaContext::~CudaContext() {
  for (CUevent event : spare_events_) {
    Call("destroy an event", [&](const CudaApi& api) {
      return api.cuEventDestroy(event);
    }).IgnoreError();
  }
  if (failed_ != nullptr) Unpin(failed_);
  api_.cuDevicePrimaryCtxRelease(device_);
}

absl::Status CudaContext::Within(absl::FunctionRef<absl::Status()> body) const {
  SHARDLINE_RETURN_IF_ERROR(api_.Check(api_.cuCtxPushCurrent(context_), "enter its context"));
  absl::Status status = body();
  CUcontext popped = nullptr;
  status.Update(api_.Check(api_.cuCtxPopCurrent(&popped), "leave its context"));
  return status;
}

absl::Status CudaContext::Call(std::string_view what,
                               absl::FunctionRef<CUresult(const CudaApi&)> call) const {
  return Within([&] { return api_.Check(call(api_), what); });
}

void CudaContext::Queue(std::string_view what, absl::FunctionRef<CUresult(const CudaApi&)> call) {
  if (status().ok()) Fail(Call(what, call));
}

void CudaContext::Fail(const absl::Status& cause) {
  if (cause.ok()) return;
  const absl::MutexLock lock(&mutex_);
  status_.Update(cause);
  std::atomic_ref(*failed_).store(1);
}

absl::Status CudaContext::status() const {
  const absl::MutexLock lock(&mutex_);
  return status_;
}

CUevent CudaContext::TakeEvent() {
  CUevent event = nullptr;
  {
    const absl::MutexLock lock(&mutex_);
    if (!spare_events_.empty()) {
      event = spare_events_.back();
      spare_events_.pop_back();
      return event;
    }
  }
  Fail(Call("create an event", [&](const CudaApi& api) {
    return api.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
  }));
  return event;
}

void CudaContext::ReturnEvent(CUevent event) {
  const absl::MutexLock lock(&mutex_);
  spare_events_.push_back(event);
}

absl::StatusOr<Buffer> CudaContext::Allocate(int64_t bytes, std::string_view purpose) {
  CUdeviceptr address = 0;
  SHARDLINE_RETURN_IF_ERROR(Call(
      absl::StrCat("allocate ", bytes, " bytes for ", purpose),
      [&](const CudaApi& api) { return api.cuMemAlloc(&address, std::max<int64_t>(bytes, 1)); }));
  const auto free = [self = shared_from_this(), address](void* /*data*/) {
    self->Fail(
        self->Call("free memory", [&](const CudaApi& api) { return api.cuMemFree(address); }));
  };
  void* data = std::bit_cast<void*>(address);
  return Buffer(data, bytes, std::shared_ptr<void>(data, free));
}

absl::StatusOr<Buffer> CudaContext::AllocatePinned(int64_t bytes, std::string_view purpose) {
  SHARDLINE_ASSIGN_OR_RETURN(void* data, Pin(bytes, purpose));
  const auto free = [self = shared_from_this()](void* pinned) { self->Unpin(pinned); };
  return Buffer(data, bytes, std::shared_ptr<void>(data, free));
}

absl::StatusOr<void*> CudaContext::Pin(int64_t bytes, std::string_view purpose) const {
  void* data = nullptr;
  SHARDLINE_RETURN_IF_ERROR(
      Call(absl::StrCat("pin ", bytes, " bytes for ", purpose), [&](const CudaApi& api) {
        // With unified addressing, which 64-bit Linux always has, kernels use the same address.
        return api.cuMemHostAlloc(&data, std::max<int64_t>(bytes, 1), CU_MEMHOSTALLOC_DEVICEMAP);
      }));
  return data;
}

void CudaContext::Unpin(void* data) const {
  Call("unpin memory", [&](const CudaApi& api) { return api.cuMemFreeHost(data); }).IgnoreError();
}

}  // namespace shardline
