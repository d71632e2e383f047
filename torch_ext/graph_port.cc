#include "torch_ext/graph_port.h"

#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

namespace py = pybind11;

// A ticket has its port's number above these bits.
constexpr int kTicketBits = 40;
// Inductor's kernels for GPUs take an op's result to be aligned to this many bytes.
constexpr int kResultAlignment = 16;

// Ops belong to the process, so there has to be one index for them. It owns nothing.
struct Index {
  absl::flat_hash_map<int64_t, std::pair<std::weak_ptr<GraphPort>, ParamId>> params;
  std::vector<std::weak_ptr<GraphPort>> ports;
};

Index& TheIndex() {
  static auto* index = new Index();
  return *index;
}

int64_t ValueIn(const stable::Tensor& tensor) {
  if (!tensor.is_host_int64() || tensor.numel() == 0)
    throw std::invalid_argument("this is no ticket of offload_tensor");
  return *reinterpret_cast<const int64_t*>(tensor.data());
}

template <typename Call>
auto WithActivations(EngineHandle& handle, const Call& call) {
  return handle.Run([&](Engine& engine) -> decltype(call(*engine.activations())) {
    const Tracer::Call traced(engine.planning().tracer(), "activations");
    if (engine.activations() != nullptr) return call(*engine.activations());
    return absl::FailedPreconditionError("the engine has been destroyed");
  });
}

}  // namespace

GraphPort::GraphPort(py::object engine, py::object on_gradient, py::object on_end,
                     py::object keeps_graph)
    : engine_object_(std::move(engine)),
      engine_(engine_object_.cast<EngineHandle&>()),
      on_gradient_(std::move(on_gradient)),
      on_end_(std::move(on_end)),
      keeps_graph_(std::move(keeps_graph)),
      params_(engine_.Run([](const Engine& given) { return given.layout().size(); })) {}

GraphPort::~GraphPort() {
  auto& params = TheIndex().params;
  for (const int64_t key : keys_) {
    // A later engine may have taken the parameter over.
    if (const auto found = params.find(key);
        found != params.end() && found->second.first.expired()) {
      params.erase(found);
    }
  }
}

void GraphPort::Register(const std::shared_ptr<GraphPort>& port, int32_t index, int64_t key) {
  if (index < 0 || index >= std::ssize(port->params_.all()))
    throw std::invalid_argument("there is no such parameter");
  const auto id = static_cast<ParamId>(index);
  port->params_[id].dtype = stable::CodeOf(
      port->engine_.Run([&](const Engine& engine) { return engine.layout()[id].dtype; }));
  port->keys_.push_back(key);
  TheIndex().params[key] = {port, id};
}

int64_t GraphPort::RegisterPort(const std::shared_ptr<GraphPort>& port) {
  port->number_ = std::ssize(TheIndex().ports);
  TheIndex().ports.push_back(port);
  return port->number_;
}

std::pair<std::shared_ptr<GraphPort>, ParamId> GraphPort::OfParam(const Tensor& param) {
  const bool is_token = param.is_host_int64() && param.numel() == 1;
  const auto found =
      TheIndex().params.find(is_token ? ValueIn(param) : reinterpret_cast<intptr_t>(param.data()));
  if (found != TheIndex().params.end()) {
    if (auto port = found->second.first.lock()) return {std::move(port), found->second.second};
  }
  throw std::runtime_error("a compiled graph uses a parameter that belongs to no live engine");
}

std::shared_ptr<GraphPort> GraphPort::OfNumber(int64_t number) {
  const auto& ports = TheIndex().ports;
  if (auto port = number >= 0 && number < std::ssize(ports) ? ports[number].lock() : nullptr)
    return port;
  throw std::runtime_error(
      absl::StrCat("a compiled graph uses engine ", number, ", which is gone"));
}

std::shared_ptr<GraphPort> GraphPort::OfTicket(const Tensor& ticket) {
  return OfNumber(ValueIn(ticket) >> kTicketBits);
}

GraphPort::Tensor GraphPort::Gather(ParamId id, int64_t numel) {
  Param& param = params_[id];
  param.whole = engine_.Run([&](Engine& engine) -> absl::StatusOr<Buffer> {
    if (engine.layout()[id].numel != numel) {
      return absl::InvalidArgumentError(
          absl::StrCat("'", engine.layout()[id].name, "' does not have ", numel, " elements"));
    }
    SHARDLINE_RETURN_IF_ERROR(engine.weights().Gather(id));
    return engine.weights().Destination(id);
  });
  ++param.holds;
  return Tensor::Over(param.whole.data(), numel, param.dtype, engine_.device());
}

void GraphPort::Wait(ParamId id) {
  engine_.Run([&](Engine& engine) { return engine.weights().Wait(id).status(); });
}

void GraphPort::EndHold(ParamId id) {
  engine_.Run([&](Engine& engine) { return engine.weights().Release(id); });
  if (--params_[id].holds == 0) params_[id].whole = {};
}

void GraphPort::Release(ParamId id, const Tensor& result, int64_t users) {
  Param& param = params_[id];
  if (users < 1) throw std::invalid_argument("release_param needs a positive count of users");
  const auto offset =
      reinterpret_cast<intptr_t>(result.data()) - reinterpret_cast<intptr_t>(param.whole.data());
  if (result.numel() > 0 && offset >= 0 && offset < param.whole.size()) {
    throw std::runtime_error("release_param was given the gathered weight, and not a result of it");
  }
  if (++param.users_done[users] < users) return;
  param.users_done[users] = 0;
  EndHold(id);
}

void GraphPort::ReleaseAll() {
  for (size_t index = 0; index < params_.all().size(); ++index) {
    const auto id = static_cast<ParamId>(index);
    params_[id].users_done.clear();
    while (params_[id].holds > 0) EndHold(id);
  }
}

void GraphPort::Prefetch(const std::vector<ParamId>& ids) {
  engine_.Run([&](Engine& engine) { return engine.weights().Expect(ids); });
}

void GraphPort::MoveWeight(ParamId id, bool to_device) {
  engine_.Run([&](Engine& engine) { return engine.planning().MoveWeight(id, to_device); });
}

void GraphPort::Reduce(ParamId id, const Tensor& gradient) {
  if (gradient.dtype() != params_[id].dtype)
    throw std::invalid_argument("a gradient must have its parameter's dtype");
  const Buffer memory = gradient.Memory(engine_.device());
  if (params_[id].direct) {
    took_gradient_ = true;
    engine_.Run([&](Engine& engine) { return engine.Reduce(id, memory); });
  } else {
    on_gradient_(static_cast<int32_t>(id), ToDlpack(memory, engine_.device()));
  }
}

void GraphPort::OpenPass(const std::vector<int32_t>& direct) {
  for (const ParamId id : ToIds(direct)) params_[id].direct = true;
}

bool GraphPort::ClosePass() {
  for (Param& param : params_.all()) param.direct = false;
  return std::exchange(took_gradient_, false);
}

GraphPort::Tensor GraphPort::Offload(const Tensor& value) {
  for (const int64_t ticket : std::exchange(forgotten_, {})) Drop(ticket);
  const Buffer memory = value.Memory(engine_.device());
  if (memory.size() == 0) throw std::invalid_argument("an empty tensor cannot be offloaded");
  const auto offloaded =
      WithActivations(engine_, [&](Activations& store) { return store.Offload(memory); });
  const int64_t ticket = (number_ << kTicketBits) + ++tickets_;
  saved_[ticket] = {offloaded ? Tensor() : value, offloaded, value.dtype()};
  new_tickets_.push_back(ticket);
  return Tensor::Repeating(ticket, value.sizes());
}

GraphPort::Saved& GraphPort::Find(const Tensor& ticket) {
  const auto found = saved_.find(ValueIn(ticket));
  if (found != saved_.end()) return found->second;
  throw std::runtime_error(
      "an activation has been freed. To go backward through a graph twice, pass retain_graph=True");
}

GraphPort::Tensor GraphPort::Reload(const Tensor& ticket) {
  const Saved saved = Find(ticket);
  if (!saved.offloaded) {
    const bool aligned = reinterpret_cast<intptr_t>(saved.resident.data()) % kResultAlignment == 0;
    return aligned ? saved.resident : saved.resident.Clone();
  }
  Tensor value = Tensor::Empty(ticket.sizes(), saved.dtype, engine_.device());
  const Buffer memory = value.Memory(engine_.device());
  WithActivations(engine_,
                  [&](Activations& store) { return store.Reload(*saved.offloaded, memory); });
  return value;
}

void GraphPort::Await(const Tensor& ticket) {
  if (const auto offloaded = Find(ticket).offloaded) {
    WithActivations(engine_, [&](Activations& store) { return store.Wait(*offloaded); });
  }
}

void GraphPort::Free(const Tensor& ticket) {
  if (!keeps_graph_().cast<bool>()) Drop(ValueIn(ticket));
}

void GraphPort::Drop(int64_t ticket) {
  const auto node = saved_.extract(ticket);
  if (node.empty() || !node.mapped().offloaded) return;
  engine_.Run([offloaded = *node.mapped().offloaded](Engine& engine) {
    if (engine.activations() != nullptr) engine.activations()->Free(offloaded);
  });
}

void GraphPort::Forget(const std::vector<int64_t>& tickets) {
  for (const int64_t ticket : tickets) {
    const auto found = saved_.find(ticket);
    if (found == saved_.end()) continue;
    found->second.offloaded ? forgotten_.push_back(ticket) : Drop(ticket);
  }
}

}  // namespace shardline
