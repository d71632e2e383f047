#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "pybind11/stl.h"
#include "torch_ext/bindings.h"
#include "torch_ext/graph_port.h"
#include "torch_ext/stable_abi.h"

namespace shardline {
namespace {

namespace py = pybind11;
using stable::Tensor;
using stable::Value;

void AllgatherParam(Value* stack) {
  const Tensor param(stack[0]);
  Tensor::ListOf(stack[4]);
  const auto [port, id] = GraphPort::OfParam(param);
  stack[0] = port->Gather(id, static_cast<int64_t>(stack[1])).Share();
}

void PrefetchParamsFused(Value* stack) {
  absl::flat_hash_map<std::shared_ptr<GraphPort>, std::vector<ParamId>> ids;
  std::vector<std::shared_ptr<GraphPort>> ports;  // In an order that all ranks share.
  for (const Tensor& param : Tensor::ListOf(stack[0])) {
    const auto [port, id] = GraphPort::OfParam(param);
    if (!ids.contains(port)) ports.push_back(port);
    ids[port].push_back(id);
  }
  for (const auto& port : ports) port->Prefetch(ids[port]);
}

void WaitAllgather(Value* stack) {
  const Tensor whole(stack[0]);
  const auto [port, id] = GraphPort::OfParam(Tensor(stack[1]));
  port->Wait(id);
  stack[0] = whole.Share();
}

void ReleaseParam(Value* stack) {
  const Tensor result(stack[0]);
  const auto [port, id] = GraphPort::OfParam(Tensor(stack[1]));
  port->Release(id, result, static_cast<int64_t>(stack[2]));
  stack[0] = result.Share();
}

void ReduceGrad(Value* stack) {
  const Tensor gradient(stack[0]);
  const auto [port, id] = GraphPort::OfParam(Tensor(stack[1]));
  port->Reduce(id, gradient);
}

void EndBackward(Value* stack) { GraphPort::OfParam(Tensor(stack[0])).first->EndBackward(); }

template <bool kToDevice>
void MoveParameter(Value* stack) {
  const auto [port, id] = GraphPort::OfParam(Tensor(stack[0]));
  port->MoveWeight(id, kToDevice);
}

void OffloadTensor(Value* stack) {
  const Tensor value(stack[0]);
  stack[0] = GraphPort::OfNumber(static_cast<int64_t>(stack[1]))->Offload(value).Share();
}

void WaitOffload(Value* stack) {
  const Tensor ticket(stack[0]);
  GraphPort::OfTicket(ticket)->Await(ticket);
  stack[0] = ticket.Share();
}

void ReloadTensor(Value* stack) {
  const Tensor ticket(stack[0]);
  stack[0] = GraphPort::OfTicket(ticket)->Reload(ticket).Share();
}

void WaitReload(Value* stack) {
  const Tensor value(stack[0]);
  const Tensor ticket(stack[1]);
  GraphPort::OfTicket(ticket)->Await(ticket);
  stack[0] = value.Share();
}

void FreeTensors(Value* stack) {
  const std::vector<Tensor> tickets = Tensor::ListOf(stack[0]);
  Tensor::ListOf(stack[1]);
  for (const Tensor& ticket : tickets) GraphPort::OfTicket(ticket)->Free(ticket);
}

// Returns the error, which lasts until the thread's next one, or null.
const char* Try(void (*body)(Value*), Value* stack) noexcept {
  thread_local std::string error;
  const PyGILState_STATE state = PyGILState_Ensure();
  const char* result = nullptr;
  try {
    body(stack);
  } catch (const py::error_already_set& raised) {
    if (raised.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    result = (error = raised.what()).c_str();
  } catch (const std::exception& raised) {
    result = (error = raised.what()).c_str();
  }
  PyGILState_Release(state);
  return result;
}

template <void (*kBody)(Value*)>
void Boxed(Value* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  if (const char* error = Try(kBody, stack)) stable::RaiseInTorch(error);
}

// docs/compile.md explains them. What the engine owns is declared an alias of what names it, so
// that a compiler never writes into it.
constexpr stable::Op kOps[] = {
    {"allgather_param",
     "(Tensor(a) param, int numel, ScalarType dtype, Device device, Tensor[] after) -> Tensor(a)",
     Boxed<AllgatherParam>},
    {"prefetch_params_fused", "(Tensor[] params) -> ()", Boxed<PrefetchParamsFused>},
    {"wait_allgather", "(Tensor(a) whole, Tensor param) -> Tensor(a)", Boxed<WaitAllgather>},
    {"release_param", "(Tensor(a) result, Tensor param, int users) -> Tensor(a)",
     Boxed<ReleaseParam>},
    {"reduce_grad", "(Tensor gradient, Tensor param) -> ()", Boxed<ReduceGrad>},
    {"end_backward", "(Tensor param) -> ()", Boxed<EndBackward>},
    {"offload_parameter", "(Tensor param) -> ()", Boxed<MoveParameter<false>>},
    {"reload_parameter", "(Tensor param) -> ()", Boxed<MoveParameter<true>>},
    {"offload_tensor", "(Tensor value, int engine) -> Tensor", Boxed<OffloadTensor>},
    {"wait_offload", "(Tensor(a) ticket) -> Tensor(a)", Boxed<WaitOffload>},
    {"reload_tensor", "(Tensor(a) ticket, ScalarType dtype, Device device) -> Tensor(a)",
     Boxed<ReloadTensor>},
    {"wait_reload", "(Tensor(a) value, Tensor ticket) -> Tensor(a)", Boxed<WaitReload>},
    {"free_tensors", "(Tensor[] tickets, Tensor[] after) -> ()", Boxed<FreeTensors>},
};

}  // namespace

void DefineGraphOps(py::module_& module) {
  py::module_::import("torch");
  stable::DefineOps("shardline", kOps);
  py::class_<GraphPort, std::shared_ptr<GraphPort>>(module, "GraphPort")
      .def(py::init<py::object, py::object, py::object, py::object>())
      .def("register", &GraphPort::Register)
      .def("register_port", &GraphPort::RegisterPort)
      .def("open_pass", &GraphPort::OpenPass)
      .def("close_pass", &GraphPort::ClosePass)
      .def("release_all", &GraphPort::ReleaseAll)
      .def("take_tickets", &GraphPort::TakeTickets)
      .def("forget", &GraphPort::Forget);
}

}  // namespace shardline
