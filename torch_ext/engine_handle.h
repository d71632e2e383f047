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
#include "zero/engine.h"

namespace shardline {

// Errors become ValueError for bad arguments, and RuntimeError otherwise.
inline void Unwrap(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsInvalidArgument(status)) throw std::invalid_argument(std::string(status.message()));
  throw std::runtime_error(std::string(status.message()));
}

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Unwrap(result.status());
  return *std::move(result);
}

// An Engine for Python. Calls may come from any thread, autograd's included, and run one at a
// time without the GIL, which the engine's own threads may need meanwhile.
class EngineHandle {
 public:
  explicit EngineHandle(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}
  ~EngineHandle() { Close(); }

  // Returns the value of call(engine), which is a Status or a StatusOr, or throws its error.
  template <typename Call>
  auto Run(const Call& call) {
    if (getpid() != pid_)
      throw std::runtime_error("a forked process cannot use its parent's engine");
    const pybind11::gil_scoped_release no_gil;
    const absl::MutexLock lock(&mutex_);
    if (engine_ == nullptr) throw std::runtime_error("the engine has been closed");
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
  absl::Mutex mutex_;
  std::unique_ptr<Engine> engine_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_ENGINE_HANDLE_H_
