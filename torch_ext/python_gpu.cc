#include "torch_ext/python_gpu.h"

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "torch_ext/dlpack.h"

namespace shardline {

namespace py = pybind11;

namespace {

// A pending call of Python's, which owns its argument.
int Raise(void* error) {
  std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(error))->restore();
  return -1;
}

}  // namespace

PythonGpu::PythonGpu(py::object gpu)
    : gpu_(std::move(gpu)),
      tensor_device_(gpu_.attr("device").attr("type").cast<std::string>() == "cuda"
                         ? DLDevice{kDLCUDA, gpu_.attr("index").cast<int>()}
                         : kHostDevice) {}

PythonGpu::~PythonGpu() {
  const PyGILState_STATE state = PyGILState_Ensure();
  Py_XDECREF(gpu_.release().ptr());
  PyGILState_Release(state);
}

GpuRequest PythonGpu::Request() {
  return {.driver = gpu_.attr("driver").cast<std::string>(),
          .nccl = gpu_.attr("nccl").cast<std::string>(),
          .ordinal = gpu_.attr("index").cast<int>(),
          .stream = CurrentStream(),
          .allocator = shared_from_this(),
          .identity = gpu_.attr("identity")().cast<std::string>(),
          .cpu_remedy = gpu_.attr("cpu_remedy").cast<std::string>()};
}

CUstream PythonGpu::CurrentStream() const {
  const py::gil_scoped_acquire gil;
  return std::bit_cast<CUstream>(gpu_.attr("current_stream")().cast<uintptr_t>());
}

absl::StatusOr<Buffer> PythonGpu::Allocate(int64_t bytes, std::string_view /*purpose*/) {
  const py::gil_scoped_acquire gil;
  // A signal's handler may raise in any Python code. Its KeyboardInterrupt or SystemExit is no
  // failure of the engine's call, so it comes once Python runs again.
  std::unique_ptr<py::error_already_set> interrupt;
  const absl::Cleanup raise = [&] {
    if (interrupt != nullptr) Py_AddPendingCall(Raise, interrupt.release());
  };
  while (true) {
    try {
      const py::capsule memory = gpu_.attr("allocate")(std::max<int64_t>(bytes, 1));
      return FromDlpack(memory, tensor_device_).Slice(0, bytes);
    } catch (const py::error_already_set& error) {
      if (interrupt == nullptr && !error.matches(PyExc_Exception)) {
        interrupt = std::make_unique<py::error_already_set>(error);
        continue;
      }
      const bool full = error.matches(py::module_::import("torch").attr("OutOfMemoryError"));
      return absl::Status(full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
                          std::string(py::str(error.value())));
    }
  }
}

}  // namespace shardline
