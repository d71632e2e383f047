// The extension module shardline._native. Its interface is described in _native.pyi.

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "aio/io.h"
#include "comm/collective/group.h"
#include "comm/hosts/host_channels.h"
#include "comm/nccl/nccl_group.h"
#include "core/base/heap_gauge.h"
#include "core/cpu/cpu_device.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"
#include "torch_ext/aio_bindings.h"
#include "torch_ext/checkpoint_bindings.h"
#include "torch_ext/comm_bindings.h"
#include "torch_ext/dlpack.h"
#include "torch_ext/engine_handle.h"
#include "torch_ext/graph_ops.h"
#include "torch_ext/handle.h"
#include "torch_ext/init_store_bindings.h"
#include "torch_ext/plan_bindings.h"
#include "torch_ext/python_gpu.h"
#include "torch_ext/python_options.h"
#include "zero/engine.h"

namespace shardline {
namespace {

namespace py = pybind11;

// What a method's argument or result of type T is in Python.
template <typename T>
struct Bridge {
  using Python = T;
  static T In(T value, DLDevice /*device*/) { return value; }
  static T Out(T value, DLDevice /*device*/) { return value; }
};

template <>
struct Bridge<ParamId> {
  using Python = int32_t;
  static ParamId In(int32_t index, DLDevice /*device*/) { return static_cast<ParamId>(index); }
};

template <>
struct Bridge<Buffer> {
  using Python = py::capsule;
  static Buffer In(const py::capsule& capsule, DLDevice device) {
    return FromDlpack(capsule, device);
  }
  static std::optional<py::capsule> Out(Buffer buffer, DLDevice device) {
    return buffer ? std::optional(ToDlpack(std::move(buffer), device)) : std::nullopt;
  }
};

template <typename T>
using PythonOf = Bridge<std::decay_t<T>>::Python;

// Turns a method of Engine into one of EngineHandle.
template <typename Result, typename... Argument>
auto Bind(Result (Engine::*method)(Argument...)) {
  return [method](EngineHandle& handle, const PythonOf<Argument>&... given) {
    const auto call = [method, ... values = Bridge<std::decay_t<Argument>>::In(
                                   given, handle.device())](Engine& engine) {
      if constexpr (std::is_void_v<Result>) {
        (engine.*method)(values...);
        return absl::OkStatus();
      } else {
        return (engine.*method)(values...);
      }
    };
    if constexpr (std::is_void_v<decltype(handle.Run(call))>) {
      handle.Run(call);
    } else {
      return Bridge<typename Result::value_type>::Out(handle.Run(call), handle.device());
    }
  };
}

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
  if (engine.ok()) (*engine)->SetGauge(HeapGauge());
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
  if (engine.ok()) (*engine)->SetGauge([gpu](bool /*restart*/) { return gpu->AllocatedBytes(); });
  return std::make_unique<EngineHandle>(Unwrap(std::move(engine)), *connection.get(), gpu, cuda);
}

// What is missing, or nothing.
std::string CheckGpu(const std::string& driver, int index) {
  const absl::StatusOr<CudaApi> api = LoadCudaApi(driver);
  return std::string((api.ok() ? FindGpu(*api, index).status() : api.status()).message());
}

// Gather and Wait in one call, which leaves no hold behind if it fails.
py::capsule Acquire(EngineHandle& handle, int32_t index) {
  return ToDlpack(handle.Run([id = static_cast<ParamId>(index)](Engine& engine) {
    if (absl::Status status = engine.Gather(id); !status.ok())
      return absl::StatusOr<Buffer>(status);
    absl::StatusOr<Buffer> whole = engine.Wait(id);
    if (!whole.ok()) engine.Release(id).IgnoreError();
    return whole;
  }),
                  handle.device());
}

// The first, and their number.
std::pair<int64_t, int64_t> OwnElements(EngineHandle& handle, int32_t index) {
  return handle.Ask([id = static_cast<ParamId>(index)](Engine& engine) {
    const Layout& layout = engine.layout();
    return std::pair(layout.owner() * layout[id].shard_numel, layout.Owned(id));
  });
}

// The bytes that training will take without activations, for each Tier.
std::array<int64_t, 3> PredictMemory(EngineHandle& handle) {
  const Footprint all = handle.Ask([](Engine& engine) { return engine.PlannedFootprint(); });
  return {all.memory.device.total(), all.memory.host.total(), all.disk.total()};
}

StepState Step(EngineHandle& handle,
               const std::vector<std::pair<Hyperparameters, std::vector<int32_t>>>& given) {
  std::vector<ParamGroup> groups;
  for (const auto& [hyper, indices] : given) {
    groups.push_back({hyper, {}});
    for (const int32_t index : indices) groups.back().params.push_back(static_cast<ParamId>(index));
  }
  return handle.Run([&](Engine& engine) { return engine.Step(groups); });
}

void DefineUpdate(py::module_& module) {
  py::enum_<Algorithm>(module, "Algorithm")
      .value("ADAM", Algorithm::kAdam)
      .value("ADAMW", Algorithm::kAdamW)
      .value("SGD", Algorithm::kSgd)
      .value("SUBTRACT", Algorithm::kSubtract);
  py::enum_<Optimizer::State>(module, "State")
      .value("MASTER", Optimizer::State::kMaster)
      .value("FIRST_MOMENT", Optimizer::State::kFirstMoment)
      .value("SECOND_MOMENT", Optimizer::State::kSecondMoment);
  py::class_<Hyperparameters>(module, "Hyperparameters")
      .def(py::init<>())
      .def_readwrite("algorithm", &Hyperparameters::algorithm)
      .def_readwrite("learning_rate", &Hyperparameters::learning_rate)
      .def_readwrite("weight_decay", &Hyperparameters::weight_decay)
      .def_readwrite("maximize", &Hyperparameters::maximize)
      .def_readwrite("beta1", &Hyperparameters::beta1)
      .def_readwrite("beta2", &Hyperparameters::beta2)
      .def_readwrite("epsilon", &Hyperparameters::epsilon)
      .def_readwrite("bias_correction", &Hyperparameters::bias_correction)
      .def_readwrite("momentum", &Hyperparameters::momentum)
      .def_readwrite("dampening", &Hyperparameters::dampening)
      .def_readwrite("nesterov", &Hyperparameters::nesterov);
  py::class_<StepState>(module, "StepState")
      .def_readonly("loss_scale", &StepState::loss_scale)
      .def_readonly("gradient_norm", &StepState::gradient_norm)
      .def_readonly("gradient_scale", &StepState::gradient_scale)
      .def_readonly("skipped", &StepState::skipped)
      .def_readonly("futile_skips", &StepState::futile_skips);
}

void DefineEngine(py::module_& module) {
  py::register_local_exception<OutOfMemory>(module, "OutOfMemoryError",
                                            py::module_::import("torch").attr("OutOfMemoryError"));
  module.def("check_gpu", CheckGpu, py::call_guard<py::gil_scoped_release>());
  py::class_<EngineHandle> type(module, "Engine");
  DefinePlans(module, type);
  DefineCheckpoints(module, type);
  type.def_static("on_cpu", CreateOnCpu)
      .def_static("on_gpu", CreateOnGpu)
      .def("describe_memory",
           [](EngineHandle& handle) {
             return handle.Ask([](const Engine& engine) { return engine.ledger().Describe(); });
           })
      .def("symmetric_shortfall",
           [](EngineHandle& handle) {
             return handle.Ask([](const Engine& engine) {
               const SymmetricMemory* memory = engine.group().symmetric_memory.get();
               return memory == nullptr ? "" : memory->shortfall();
             });
           })
      .def("sharded",
           [](EngineHandle& handle) {
             return handle.Ask([](const Engine& engine) {
               std::vector<bool> flags;
               for (const ParamId id : engine.layout().ids()) {
                 flags.push_back(engine.layout()[id].sharded);
               }
               return flags;
             });
           })
      .def("peaks",
           [](EngineHandle& handle) {
             const auto peaks = handle.Ask([](const Engine& engine) { return engine.peaks(); });
             return std::pair(peaks.gathered_bytes, peaks.waiting_gradient_bytes);
           })
      .def("take_notices",
           [](EngineHandle& handle) {
             return handle.Ask([](Engine& engine) { return engine.TakeNotices(); });
           })
      .def("broadcast", Bind(&Engine::Broadcast))
      .def("exchange", Bind(&Engine::ExchangeValues))
      .def("load", Bind(&Engine::SetInitialValue))
      .def("acquire", Acquire)
      .def("release", Bind(&Engine::Release))
      .def("pin", Bind(&Engine::BeginWrite))
      .def("unpin", Bind(&Engine::EndWrite))
      .def("commit_writes", Bind(&Engine::CommitWrites))
      .def("begin_forward", Bind(&Engine::BeginForward))
      .def("begin_backward", Bind(&Engine::BeginBackward))
      .def("reduce", Bind(&Engine::Reduce))
      .def("end_backward", Bind(&Engine::EndBackward))
      .def("step", Step)
      .def("preview_step", Bind(&Engine::PreviewStep))
      .def("copy_gradient", Bind(&Engine::CopyGradient))
      .def("copy_master", Bind(&Engine::CopyMaster))
      .def("set_subtrahend", Bind(&Engine::SetSubtrahend))
      .def("own_elements", OwnElements)
      .def("predict_memory", PredictMemory)
      .def("discard_gradients", Bind(&Engine::DiscardGradients))
      .def("read_gradient", Bind(&Engine::ReadGradient))
      .def("write_gradient", Bind(&Engine::WriteGradient))
      .def("read_state", Bind(&Engine::ReadState))
      .def("write_state", Bind(&Engine::WriteState))
      .def("read_steps", Bind(&Engine::ReadSteps))
      .def("write_steps", Bind(&Engine::WriteSteps))
      .def("stop_training", Bind(&Engine::StopTraining))
      .def("abandon", Bind(&Engine::Abandon))
      .def("call_of", &EngineHandle::CallOf)
      .def("close", &EngineHandle::Close);
}

}  // namespace
}  // namespace shardline

PYBIND11_MODULE(_native, module) {
  shardline::DefineAio(module);
  shardline::DefineComm(module);
  shardline::DefineInitStore(module);
  shardline::DefineUpdate(module);
  shardline::DefineEngine(module);
  shardline::DefineGraphOps(module);
}
