#include "torch_ext/aio_gpu.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<std::shared_ptr<GpuIo>> GpuIo::Create(std::shared_ptr<Io> io,
                                                     const std::string& driver, int index,
                                                     const std::optional<std::string>& cufile) {
  std::shared_ptr<GpuIo> gpu(new GpuIo());
  gpu->io_ = std::move(io);
  SHARDLINE_ASSIGN_OR_RETURN(const CudaApi api, LoadCudaApi(driver));
  SHARDLINE_ASSIGN_OR_RETURN(gpu->device_, CudaDevice::Create(api, index));
  const auto open_cufile = [&](const std::string& library) -> absl::Status {
    SHARDLINE_ASSIGN_OR_RETURN(const CuFileApi functions, LoadCuFileApi(library));
    SHARDLINE_ASSIGN_OR_RETURN(gpu->cufile_, CuFile::Open(functions, gpu->device_->context()));
    return absl::OkStatus();
  };
  if (const absl::Status status = cufile ? open_cufile(*cufile) : absl::OkStatus(); !status.ok()) {
    gpu->notices_.Add("cuFile", absl::StrCat("GPUDirect Storage is missing (", status.message(),
                                             "), so GPU tensors go through host memory"));
  }
  SHARDLINE_ASSIGN_OR_RETURN(gpu->device_io_,
                             DeviceIo::Create(*gpu->io_, *gpu->device_, gpu->cufile()));
  return gpu;
}

EventPtr GpuIo::After(CUstream stream, absl::FunctionRef<EventPtr(DeviceIo&)> submit) {
  const absl::MutexLock lock(&stream_mutex_);
  device_->Join(stream);
  return submit(*device_io_);
}

std::vector<std::string> GpuIo::TakeNotices() {
  std::vector<std::string> texts = notices_.Take();
  for (std::string& text : device_io_->TakeNotices()) texts.push_back(std::move(text));
  return texts;
}

}  // namespace shardline
