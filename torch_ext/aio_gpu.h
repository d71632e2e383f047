#ifndef SHARDLINE_TORCH_EXT_AIO_GPU_H_
#define SHARDLINE_TORCH_EXT_AIO_GPU_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "aio/cufile.h"
#include "aio/device_io.h"
#include "aio/io.h"
#include "core/cuda/cuda_device.h"

namespace shardline {

// A DeviceIo with all that it needs, for the tensors of one GPU. Thread-safe.
class GpuIo {
 public:
  // `driver` and `cufile` name libraries. If cuFile does not start, there is only a notice.
  static absl::StatusOr<std::shared_ptr<GpuIo>> Create(std::shared_ptr<Io> io,
                                                       const std::string& driver, int index,
                                                       const std::optional<std::string>& cufile);

  // The request that `submit` makes follows the work that `stream` has.
  EventPtr After(CUstream stream, absl::FunctionRef<EventPtr(DeviceIo&)> submit);

  Device& device() { return *device_; }
  CuFile* cufile() { return cufile_.get(); }  // Null where it is not used.
  // Returns the notices since the last call.
  std::vector<std::string> TakeNotices();

 private:
  GpuIo() = default;

  std::shared_ptr<Io> io_;
  std::unique_ptr<CudaDevice> device_;
  std::unique_ptr<CuFile> cufile_;
  std::unique_ptr<DeviceIo> device_io_;
  Notices notices_;
  absl::Mutex stream_mutex_;
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_AIO_GPU_H_
