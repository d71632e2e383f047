// Start-up for Python. zero/start/start.h has its steps.

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "comm/start/host_map.h"
#include "comm/start/launcher.h"
#include "core/base/heap_gauge.h"
#include "core/base/wait_hook.h"
#include "pybind11/stl.h"
#include "torch_ext/bindings.h"
#include "torch_ext/engine_handle.h"
#include "torch_ext/handle.h"
#include "torch_ext/python_errors.h"
#include "torch_ext/python_gpu.h"
#include "torch_ext/python_options.h"
#include "torch_ext/torch_profiler.h"
#include "zero/start/start.h"

namespace shardline {
namespace {

namespace py = pybind11;

// Time enough to raise the error and to close the engine, which waits ten seconds for the GPU.
constexpr double kExitAfterSeconds = 30;

// These keep the GIL, so that no thread of Python changes the environment meanwhile.
void DefineLauncher(py::module_& module) {
  py::class_<Launch>(module, "Launch")
      .def_readwrite("rank", &Launch::rank)
      .def_readonly("size", &Launch::size)
      .def_readonly("local_rank", &Launch::local_rank)
      .def_readonly("one_host", &Launch::one_host)
      .def_readonly("by_srun", &Launch::by_srun)
      .def_readwrite("name", &Launch::name);
  module.def("find_tasks", [] { return Unwrap(FindTasks()); });
  module.def("sign_of_other_tasks", SignOfOtherTasks);
  module.def("first_slurm_host", [](bool of_step) { return Unwrap(FirstSlurmHost(of_step)); });
  module.def("integer_variable", [](const char* name) { return Unwrap(IntegerVariable(name)); });
}

void DefineHostMap(py::module_& module) {
  module.def("own_host_id", OwnHostId);
  py::class_<HostMap>(module, "HostMap")
      .def(py::init(&MapHosts))
      .def_readonly("name", &HostMap::name)
      .def_readonly("hosts", &HostMap::hosts)
      .def_readonly("machines", &HostMap::machines)
      .def("segment_name", &HostMap::SegmentName);
}

// What is missing, or nothing.
std::string CheckGpu(const std::string& driver, int index) {
  const absl::StatusOr<CudaApi> api = LoadCudaApi(driver);
  return std::string((api.ok() ? FindGpu(*api, index).status() : api.status()).message());
}

py::dict PathOptions(const HostMap& map, int rank, bool on_gpu, bool always_copy, int run) {
  const EngineOptions path = ChoosePath(map, rank, on_gpu, always_copy, run);
  return py::dict(py::arg("share_memory") = path.share_memory(),
                  py::arg("force_collectives") = path.force_collectives(),
                  py::arg("ranks_on_host") = path.ranks_on_host());
}

std::unique_ptr<EngineHandle> StartForPython(const Handle<Connection>& connection,
                                             const std::string& engine, const std::string& io,
                                             const std::string& cpu, py::object given_gpu,
                                             bool symmetric_memory) {
  StartRequest request = {.engine = Parse<EngineOptions>(engine),
                          .io = Parse<IoOptions>(io),
                          .cpu = Parse<CpuDeviceOptions>(cpu),
                          .symmetric_memory = symmetric_memory};
  const auto gpu =
      given_gpu.is_none() ? nullptr : std::make_shared<PythonGpu>(std::move(given_gpu));
  if (gpu != nullptr) {
    request.gpu = gpu->Request();
    request.gpu->exit_after_s = kExitAfterSeconds;
  }
  const py::gil_scoped_release no_gil;
  StartedEngine started = Unwrap(StartEngine(connection.get(), request));
  // Python gives a GPU its gauge.
  if (gpu == nullptr) started.engine->planning().tracer().SetGauge(HeapGauge());
  started.engine->planning().ranges().SetProfiler(MakeTorchProfiler());
  return std::make_unique<EngineHandle>(std::move(started.engine), *connection.get(), gpu,
                                        started.cuda);
}

}  // namespace

void DefineStart(py::module_& module) {
  DefineLauncher(module);
  DefineHostMap(module);
  module.def("check_gpu", CheckGpu, py::call_guard<py::gil_scoped_release>());
  module.def("in_stalled_wait", [] { return WaitHook::Stalled() != nullptr; });
  module.def("choose_path", PathOptions, py::arg(), py::arg(), py::arg(), py::arg(),
             py::arg("run") = 0);
  module.def("start_engine", StartForPython);
}

}  // namespace shardline
