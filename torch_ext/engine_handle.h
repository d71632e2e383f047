#ifndef SHARDLINE_TORCH_EXT_ENGINE_HANDLE_H_
#define SHARDLINE_TORCH_EXT_ENGINE_HANDLE_H_

#include <unistd.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "pybind11/pybind11.h"
#include "torch_ext/dlpack.h"
#include "torch_ext/python_gpu.h"
#include "zero/engine.h"

namespace shardline {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Errors become ValueError for bad arguments, torch's OutOfMemoryError, or RuntimeError.
inline void Unwrap(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsResourceExhausted(status)) throw OutOfMemory(std::string(status.message()));
  if (absl::IsInvalidArgument(status)) throw std::invalid_argument(std::string(status.message()));
  throw std::runtime_error(std::string(status.message()));
}

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Unwrap(result.status());
  return *std::move(result);
}

// An Engine for Python. Calls may come from any thread, autograd's included, and run one at a
// time without the GIL, which the engine's own threads may need meanwhile. On a GPU each call
// works on torch's current stream.
class EngineHandle {
 public:
  // On a GPU, `cuda` is the engine's device. Otherwise it and `gpu` are null.
  EngineHandle(std::unique_ptr<Engine> engine, std::shared_ptr<PythonGpu> gpu, CudaDevice* cuda)
      : gpu_(std::move(gpu)), cuda_(cuda), engine_(std::move(engine)) {}
  ~EngineHandle() { Close(); }

  DLDevice device() const { return gpu_ == nullptr ? kHostDevice : gpu_->tensor_device(); }

  // Returns the value of call(engine), which is a Status or a StatusOr, or throws its error.
  template <typename Call>
  auto Run(const Call& call) {
    if (getpid() != pid_)
      throw std::runtime_error("a forked process cannot use its parent's engine");
    CUstream stream = gpu_ == nullptr ? nullptr : gpu_->CurrentStream();
    const pybind11::gil_scoped_release no_gil;
    const absl::MutexLock lock(&mutex_);
    if (engine_ == nullptr) throw std::runtime_error("the engine has been closed");
    if (cuda_ != nullptr) cuda_->Join(stream);
    return Unwrap(call(*engine_));
  }

  // Ends the engine's threads. That must happen before the interpreter shuts down.
  void Close() noexcept {
    if (getpid() != pid_) {  // A forked child has none of the threads.
      [[maybe_unused]] const Engine* abandoned = ABSL_TS_UNCHECKED_READ(engine_).release();
      return;
    }
    PyThreadState* state = PyEval_SaveThread();
    {
      const absl::MutexLock lock(&mutex_);
      engine_.reset();
    }
    PyEval_RestoreThread(state);
  }

 private:
  const pid_t pid_ = getpid();
  const std::shared_ptr<PythonGpu> gpu_;
  CudaDevice* const cuda_;
  absl::Mutex mutex_;
  std::unique_ptr<Engine> engine_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_ENGINE_HANDLE_H_
