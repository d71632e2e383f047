#ifndef SHARDLINE_TORCH_EXT_HANDLE_H_
#define SHARDLINE_TORCH_EXT_HANDLE_H_

#include <unistd.h>

#include <memory>
#include <stdexcept>
#include <utility>

#include "pybind11/pybind11.h"

namespace shardline {

// Python's reference to an object that has threads, which may need the GIL in order to end. A
// forked child has none of them, so it can neither use nor destroy the object.
template <typename T>
class Handle {
 public:
  explicit Handle(std::shared_ptr<T> object)
      : object_(std::make_unique<std::shared_ptr<T>>(std::move(object))) {}
  Handle(Handle&&) noexcept = default;

  ~Handle() { Release(); }

  // Drops the reference now. The caller holds the GIL, and no other thread may be using the handle.
  void Release() {
    if (object_ == nullptr) return;
    if (getpid() != pid_) {
      [[maybe_unused]] const auto* abandoned = object_.release();
      return;
    }
    PyThreadState* state = PyEval_SaveThread();
    object_.reset();
    PyEval_RestoreThread(state);
  }

  // Throws in a forked child, and after Release.
  const std::shared_ptr<T>& get() const {
    if (getpid() != pid_)
      throw std::runtime_error("a forked process cannot use its parent's group");
    if (object_ == nullptr) throw std::runtime_error("the connection has been closed");
    return *object_;
  }
  T* operator->() const { return get().get(); }

 private:
  pid_t pid_ = getpid();
  std::unique_ptr<std::shared_ptr<T>> object_;
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_HANDLE_H_
