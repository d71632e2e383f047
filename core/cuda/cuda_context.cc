#include "core/cuda/cuda_context.h"

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

#include "absl/debugging/leak_check.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"
#include "core/base/wait_hook.h"

namespace shardline {

struct CudaContext::Errand {
  absl::Status result;
  absl::Notification done;
};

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
  void* flag = nullptr;
  SHARDLINE_RETURN_IF_ERROR(context->Call("pin the failure flag", [&](const CudaApi&) {
    // With unified addressing, which 64-bit Linux always has, kernels use the same address.
    return api.cuMemHostAlloc(&flag, sizeof(int32_t), CU_MEMHOSTALLOC_DEVICEMAP);
  }));
  context->failed_ = new (flag) int32_t(0);
  return context;
}

// The hold outlasts any release that is still going on.
CudaContext::~CudaContext() {
  if (getpid() != pid_) return;
  RunAside([api = api_, device = device_, context = context_, flag = failed_,
            events = std::move(spare_events_)] {
    const absl::Status status = api.Within(context, [&] {
      for (CUevent event : events) api.cuEventDestroy(event);
      if (flag != nullptr) api.cuMemFreeHost(flag);
      return absl::OkStatus();
    });
    api.cuDevicePrimaryCtxRelease(device);
    return status;
  });
}

absl::Status CudaContext::Within(absl::FunctionRef<absl::Status()> body) const {
  return api_.Within(context_, body);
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

void CudaContext::Await(absl::FunctionRef<bool()> done) {
  WaitHook::AwaitGpu([&] { return done() || !status().ok(); }, absl::InfiniteDuration(),
                     [this](const absl::Status& cause) { Fail(cause); });
}

void CudaContext::Drain(absl::FunctionRef<bool()> done) {
  if (!status().ok() && !Poll([&] { return lost_ || done(); }, WaitHook::kStallTime)) Lose();
}

// Host tasks that are still queued refer to this object.
void CudaContext::Lose() {
  if (!lost_.exchange(true)) absl::IgnoreLeak(new std::shared_ptr(weak_from_this().lock()));
}

void CudaContext::Release(absl::AnyInvocable<absl::Status(const CudaApi&)> call) {
  if (lost_ || getpid() != pid_) {
    absl::IgnoreLeak(new auto(std::move(call)));
    return;
  }
  const std::optional<absl::Status> result =
      RunAside([api = api_, context = context_, call = std::move(call)]() mutable {
        return api.Within(context, [&] { return call(api); });
      });
  if (result.has_value()) return Fail(*result);
  if (!status().ok()) Lose();
}

std::optional<absl::Status> CudaContext::RunAside(absl::AnyInvocable<absl::Status()> work) {
  const auto errand = std::make_shared<Errand>();
  std::shared_ptr<Errand> before;
  bool is_behind = false;
  {
    const absl::MutexLock lock(&mutex_);
    before = std::exchange(last_, errand);
    is_behind = late_ != nullptr && !late_->done.HasBeenNotified();
  }
  std::thread thread([errand, before, work = std::move(work)]() mutable {
    if (before != nullptr) before->done.WaitForNotification();
    errand->result = work();
    errand->done.Notify();
  });
  if (!is_behind && errand->done.WaitForNotificationWithTimeout(WaitHook::kStallTime)) {
    thread.join();
    return errand->result;
  }
  thread.detach();
  const absl::MutexLock lock(&mutex_);
  late_ = errand;
  return std::nullopt;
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
    self->Release(
        [address](const CudaApi& api) { return api.Check(api.cuMemFree(address), "free memory"); });
  };
  void* data = std::bit_cast<void*>(address);
  return Buffer(data, bytes, std::shared_ptr<void>(data, free));
}

}  // namespace shardline
