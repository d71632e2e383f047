// The extension module shardline._native. Its interface is described in _native.pyi.

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "aio/io.h"
#include "comm/collective/group.h"
#include "comm/hosts/host_channels.h"
#include "comm/nccl/nccl_group.h"
#include "core/base/heap_gauge.h"
#include "core/cpu/cpu_device.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"
#include "torch_ext/bindings.h"
#include "torch_ext/comm_bindings.h"
#include "torch_ext/engine_handle.h"
#include "torch_ext/handle.h"
#include "torch_ext/python_gpu.h"
#include "torch_ext/python_options.h"
#include "zero/engine.h"

namespace shardline {
namespace {

namespace py = pybind11;

// An engine that uses no disk starts no thread for it.
OffloadResources MakeResources(const std::optional<std::string>& io) {
  return {.io = io ? Unwrap(Io::Create(Parse<IoOptions>(*io))) : nullptr};
}

std::unique_ptr<EngineHandle> CreateOnCpu(const std::string& options,
                                          const Handle<Connection>& connection,
                                          const std::string& device,
                                          const std::optional<std::string>& io) {
  const py::gil_scoped_release no_gil;
  HostChannels channels = Unwrap(OpenHostChannels(connection.get()));
  auto engine =
      Engine::Create(Parse<EngineOptions>(options), MakeCpuDevice(Parse<CpuDeviceOptions>(device)),
                     MakeHostGroup(std::move(channels)), MakeResources(io));
  if (engine.ok()) (*engine)->planning().tracer().SetGauge(HeapGauge());
  return std::make_unique<EngineHandle>(Unwrap(std::move(engine)), *connection.get(), nullptr,
                                        nullptr);
}

// Without `nccl`, the rank is alone and makes no collective on the GPU.
std::unique_ptr<EngineHandle> CreateOnGpu(const std::string& options,
                                          const Handle<Connection>& connection, py::object given,
                                          const std::optional<std::string>& nccl,
                                          const std::optional<std::string>& io) {
  const auto gpu = std::make_shared<PythonGpu>(std::move(given));
  const py::gil_scoped_release no_gil;
  std::unique_ptr<CudaDevice> device = Unwrap(gpu->CreateDevice());
  CudaDevice* cuda = device.get();
  HostChannels channels = Unwrap(OpenHostChannels(connection.get()));
  Group group = nccl ? Unwrap(ConnectNcclGroup(Parse<NcclOptions>(*nccl), Unwrap(gpu->FindNccl()),
                                               *cuda, std::move(channels)))
                     : MakeHostGroup(std::move(channels));
  auto engine = Engine::Create(Parse<EngineOptions>(options), std::move(device), std::move(group),
                               MakeResources(io));
  if (engine.ok())
    (*engine)->planning().tracer().SetGauge(
        [gpu](bool /*restart*/) { return gpu->AllocatedBytes(); });
  return std::make_unique<EngineHandle>(Unwrap(std::move(engine)), *connection.get(), gpu, cuda);
}

// What is missing, or nothing.
std::string CheckGpu(const std::string& driver, int index) {
  const absl::StatusOr<CudaApi> api = LoadCudaApi(driver);
  return std::string((api.ok() ? FindGpu(*api, index).status() : api.status()).message());
}

}  // namespace
}  // namespace shardline

PYBIND11_MODULE(_native, module) {
  shardline::DefineAio(module);
  shardline::DefineComm(module);
  shardline::DefineInitStore(module);
  pybind11::class_<shardline::EngineHandle> engine(module, "Engine");
  shardline::DefineEngine(module, engine);
  shardline::DefinePlans(module, engine);
  shardline::DefineCheckpoints(module, engine);
  shardline::DefineGraphOps(module);
  module.def("check_gpu", shardline::CheckGpu,
             pybind11::call_guard<pybind11::gil_scoped_release>());
  engine.def_static("on_cpu", shardline::CreateOnCpu).def_static("on_gpu", shardline::CreateOnGpu);
}
