#include "core/cuda/cuda_stream.h"

#include <utility>

#include "core/base/status_macros.h"

namespace shardline {
namespace {

class CudaEvent final : public Event {
 public:
  // It records after a failure too, so that memory can be freed safely.
  CudaEvent(std::shared_ptr<CudaContext> context, CUstream stream)
      : context_(std::move(context)), handle_(context_->lost() ? nullptr : context_->TakeEvent()) {
    if (handle_ == nullptr) return;
    context_->Fail(context_->Call(
        "record an event", [&](const CudaApi& api) { return api.cuEventRecord(handle_, stream); }));
  }

  // A wait that is queued already keeps to this recording when the event is recorded again.
  ~CudaEvent() override {
    if (handle_ != nullptr) context_->ReturnEvent(handle_);
  }

  bool Reached() const override {
    if (handle_ == nullptr || context_->lost()) return true;
    bool waiting = false;
    context_->Fail(context_->Call("run the GPU's work", [&](const CudaApi& api) {
      const CUresult result = api.cuEventQuery(handle_);
      waiting = result == CUDA_ERROR_NOT_READY;
      return waiting ? CUDA_SUCCESS : result;
    }));
    return !waiting;
  }

  absl::Status Synchronize() const override {
    context_->Await([&] { return Reached(); });
    context_->Drain([&] { return Reached(); });
    return context_->status();
  }

  CUevent handle() const { return handle_; }

 private:
  const std::shared_ptr<CudaContext> context_;
  CUevent handle_;
};

struct HostTask {
  static void Run(void* self) {
    const std::unique_ptr<HostTask> task(static_cast<HostTask*>(self));
    if (task->context.status().ok()) task->context.Fail(task->function());
  }

  CudaContext& context;  // The stream holds it, and waits for its work.
  absl::AnyInvocable<absl::Status()> function;
};

}  // namespace

CudaStream::CudaStream(std::shared_ptr<CudaContext> context, CUstream handle)
    : context_(std::move(context)), handle_(handle) {}

absl::StatusOr<std::unique_ptr<CudaStream>> CudaStream::Create(
    std::shared_ptr<CudaContext> context) {
  CUstream handle = nullptr;
  SHARDLINE_RETURN_IF_ERROR(context->Call("create a stream", [&](const CudaApi& api) {
    int lowest = 0;
    int highest = 0;
    const CUresult known = api.cuCtxGetStreamPriorityRange(&lowest, &highest);
    if (known != CUDA_SUCCESS) return known;
    return api.cuStreamCreateWithPriority(&handle, CU_STREAM_NON_BLOCKING, highest);
  }));
  auto stream = std::make_unique<CudaStream>(std::move(context), handle);
  stream->owned_ = true;
  return stream;
}

CudaStream::~CudaStream() {
  CudaEvent(context_, handle_).Synchronize().IgnoreError();
  if (!owned_ || context_->lost()) return;
  context_->Fail(context_->Call("destroy a stream",
                                [&](const CudaApi& api) { return api.cuStreamDestroy(handle_); }));
}

void CudaStream::Enqueue(absl::AnyInvocable<absl::Status()> task) {
  context_->Queue("queue a host task", [&](const CudaApi& api) {
    auto* owned = new HostTask{*context_, std::move(task)};
    const CUresult result = api.cuLaunchHostFunc(handle_, HostTask::Run, owned);
    if (result != CUDA_SUCCESS) delete owned;
    return result;
  });
}

EventPtr CudaStream::Record() { return std::make_shared<CudaEvent>(context_, handle_); }

void CudaStream::Wait(EventPtr event) {
  if (dynamic_cast<const CudaEvent*>(event.get()) != nullptr) return MakeWait(handle_, *event);
  // A host function that blocked would hold up those of all other streams.
  context_->Fail(event->Synchronize());
}

void CudaStream::Precede(CUstream other) {
  if (other != handle_) MakeWait(other, CudaEvent(context_, handle_));
}

void CudaStream::MoveTo(CUstream next) {
  Precede(next);
  handle_ = next;
}

// Also after a failure: the work before the event may still use memory that is about to be freed.
void CudaStream::MakeWait(CUstream waiter, const Event& event) {
  CUevent handle = static_cast<const CudaEvent&>(event).handle();
  if (handle == nullptr) return;
  context_->Fail(context_->Call("wait for an event", [&](const CudaApi& api) {
    return api.cuStreamWaitEvent(waiter, handle, CU_EVENT_WAIT_DEFAULT);
  }));
}

}  // namespace shardline
