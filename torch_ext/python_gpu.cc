#include "torch_ext/python_gpu.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/base/status_macros.h"
#include "torch_ext/dlpack.h"

namespace shardline {

namespace py = pybind11;

PythonGpu::PythonGpu(py::object gpu)
    : gpu_(std::move(gpu)),
      driver_(gpu_.attr("driver").cast<std::string>()),
      nccl_(gpu_.attr("nccl").cast<std::string>()),
      index_(gpu_.attr("index").cast<int>()),
      tensor_device_(gpu_.attr("device").attr("type").cast<std::string>() == "cuda"
                         ? DLDevice{kDLCUDA, index_}
                         : kHostDevice) {}

PythonGpu::~PythonGpu() {
  const PyGILState_STATE state = PyGILState_Ensure();
  Py_XDECREF(gpu_.release().ptr());
  PyGILState_Release(state);
}

absl::StatusOr<std::unique_ptr<CudaDevice>> PythonGpu::CreateDevice() {
  SHARDLINE_ASSIGN_OR_RETURN(const CudaApi api, LoadCudaApi(driver_));
  return CudaDevice::Create(api, index_, CurrentStream(), shared_from_this());
}

CUstream PythonGpu::CurrentStream() const {
  const py::gil_scoped_acquire gil;
  return std::bit_cast<CUstream>(gpu_.attr("current_stream")().cast<uintptr_t>());
}

int64_t PythonGpu::AllocatedBytes() const {
  const py::gil_scoped_acquire gil;
  return gpu_.attr("allocated_bytes")().cast<int64_t>();
}

absl::StatusOr<Buffer> PythonGpu::Allocate(int64_t bytes, std::string_view /*purpose*/) {
  const py::gil_scoped_acquire gil;
  try {
    const py::capsule memory = gpu_.attr("allocate")(std::max<int64_t>(bytes, 1));
    return FromDlpack(memory, tensor_device_).Slice(0, bytes);
  } catch (const py::error_already_set& error) {
    const bool full = error.matches(py::module_::import("torch").attr("OutOfMemoryError"));
    return absl::Status(full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
                        std::string(py::str(error.value())));
  }
}

}  // namespace shardline
