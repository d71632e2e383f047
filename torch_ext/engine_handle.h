#ifndef SHARDLINE_TORCH_EXT_ENGINE_HANDLE_H_
#define SHARDLINE_TORCH_EXT_ENGINE_HANDLE_H_

#include <unistd.h>

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/cleanup/cleanup.h"
#include "absl/synchronization/mutex.h"
#include "pybind11/pybind11.h"
#include "torch_ext/call_mark.h"
#include "torch_ext/dlpack.h"
#include "torch_ext/interruptible.h"
#include "torch_ext/python_errors.h"
#include "torch_ext/python_gpu.h"
#include "zero/engine.h"

namespace shardline {

// Returns call(object) as a Status or a StatusOr, whether or not it can fail.
template <typename Call, typename Object>
auto ResultOf(const Call& call, Object& object) {
  using Result = decltype(call(object));
  if constexpr (std::is_void_v<Result>) {
    call(object);
    return absl::OkStatus();
  } else if constexpr (requires(const Result& result) { result.ok(); }) {
    return call(object);
  } else {
    return absl::StatusOr<Result>(call(object));
  }
}

// An Engine for Python. Calls may come from any thread, autograd's included, and run one at a
// time without the GIL, which the engine's own threads may need meanwhile. On a GPU each call
// works on torch's current stream.
class EngineHandle {
 public:
  // On a GPU, `cuda` is the engine's device. Otherwise it and `gpu` are null.
  // `connection` is the one under the engine's group.
  EngineHandle(std::unique_ptr<Engine> engine, Connection& connection,
               std::shared_ptr<PythonGpu> gpu, CudaDevice* cuda)
      : connection_(connection), gpu_(std::move(gpu)), cuda_(cuda), engine_(std::move(engine)) {}
  ~EngineHandle() { Close(); }

  DLDevice device() const { return gpu_ == nullptr ? kHostDevice : gpu_->tensor_device(); }

  // Returns call(engine). Of a Status or a StatusOr it throws the error, and returns any value.
  template <typename Call>
  auto Run(const Call& call) {
    if (getpid() != pid_)
      throw std::runtime_error("a forked process cannot use its parent's engine");
    CUstream stream = gpu_ == nullptr ? nullptr : gpu_->CurrentStream();
    const uint64_t thread = PyThread_get_thread_ident();
    if (CallOf(thread) != 0)
      throw std::runtime_error("a signal handler cannot use an engine that it has interrupted");
    const pybind11::gil_scoped_release no_gil;
    const absl::MutexLock lock(&mutex_);
    if (engine_ == nullptr) throw std::runtime_error("the engine has been closed");
    if (cuda_ != nullptr) cuda_->Join(stream);
    const auto inside = mark_.Enter(thread);
    Engine& engine = *engine_;
    const absl::Cleanup deliver = [&engine] { engine.planning().ranges().Deliver(); };
    return Unwrap(Interruptible(connection_, /*may_compute=*/true).Run([&] {
      return ResultOf(call, engine);
    }));
  }

  // The number of the call that this Python thread is in, or 0.
  int64_t CallOf(uint64_t thread) const { return mark_.CallOf(thread); }

  // Ends the engine's threads. That must happen before the interpreter shuts down.
  void Close() noexcept {
    if (getpid() != pid_) {  // A forked child has none of the threads.
      [[maybe_unused]] const Engine* abandoned = ABSL_TS_UNCHECKED_READ(engine_).release();
      return;
    }
    PyThreadState* state = PyEval_SaveThread();
    bool interrupted = false;
    {
      const absl::MutexLock lock(&mutex_);
      if (engine_ != nullptr && cuda_ != nullptr) interrupted = !AwaitGpu(*engine_);
      engine_.reset();
    }
    PyEval_RestoreThread(state);
    if (interrupted) PyErr_SetInterrupt();
  }

 private:
  // Returns false if Ctrl-C has ended the wait.
  bool AwaitGpu(Engine& engine) noexcept try {
    return Interruptible(connection_, /*may_compute=*/true).Run([&] {
      engine.Quiesce();
      return true;
    });
  } catch (...) {
    return false;
  }

  const pid_t pid_ = getpid();
  Connection& connection_;
  CallMark mark_;
  const std::shared_ptr<PythonGpu> gpu_;
  CudaDevice* const cuda_;
  absl::Mutex mutex_;
  std::unique_ptr<Engine> engine_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_ENGINE_HANDLE_H_
