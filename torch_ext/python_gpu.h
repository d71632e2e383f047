#ifndef SHARDLINE_TORCH_EXT_PYTHON_GPU_H_
#define SHARDLINE_TORCH_EXT_PYTHON_GPU_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/device/allocator.h"
#include "dlpack/dlpack.h"
#include "pybind11/pybind11.h"
#include "zero/start/start.h"

namespace shardline {

// Adapts shardline._job.gpu.Gpu, which gives torch's allocator and current stream. Creating it
// needs the GIL. Its methods and destructor take the GIL themselves.
class PythonGpu final : public Allocator, public std::enable_shared_from_this<PythonGpu> {
 public:
  explicit PythonGpu(pybind11::object gpu);
  ~PythonGpu() override;

  DLDevice tensor_device() const { return tensor_device_; }
  // Asks for this GPU, with torch's current stream and this allocator. It needs the GIL.
  GpuRequest Request();

  // The calling thread's. Throws if torch does.
  CUstream CurrentStream() const;
  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override;

 private:
  pybind11::object gpu_;
  const DLDevice tensor_device_;
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_PYTHON_GPU_H_
