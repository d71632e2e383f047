// Python's view of zero/engine.h, and of the facets for weights, values and the group.

#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "core/base/status_macros.h"
#include "torch_ext/bindings.h"
#include "torch_ext/engine_methods.h"

namespace shardline {
namespace {

namespace py = pybind11;

std::vector<bool> ShardedFlags(EngineHandle& handle) {
  return handle.Run([](const Engine& engine) {
    std::vector<bool> flags;
    for (const ParamId id : engine.layout().ids()) flags.push_back(engine.layout()[id].sharded);
    return flags;
  });
}

bool TravelsAsCodes(EngineHandle& handle, int32_t index) {
  return handle.Run([id = static_cast<ParamId>(index)](const Engine& engine) {
    return IsCoded(engine.layout()[id].gather_dtype);
  });
}

// For each parameter: this rank's shard, the number of shards, and Layout::IsFirstCopy.
std::vector<std::tuple<int, int, bool>> Shares(EngineHandle& handle) {
  return handle.Run([](const Engine& engine) {
    const Layout& layout = engine.layout();
    std::vector<std::tuple<int, int, bool>> shares;
    for (const ParamId id : layout.ids()) {
      shares.emplace_back(layout.owner(id), layout.owners(id), layout.IsFirstCopy(id));
    }
    return shares;
  });
}

// The data ranks that own the parameter's shards in this rank's shard group.
std::vector<int> OwnerRanks(EngineHandle& handle, int32_t index) {
  return handle.Run([id = static_cast<ParamId>(index)](const Engine& engine) {
    const Domain& domain = engine.layout().DomainOf(id);
    const int own = engine.layout().rank();
    if (domain.owners == 1) return std::vector<int>{own};
    std::vector<int> ranks;
    for (int rank = 0; rank < engine.layout().world_size(); ++rank) {
      if (domain.shard_colors[rank] == domain.shard_colors[own]) ranks.push_back(rank);
    }
    return ranks;
  });
}

// Returns the first element that this rank owns, and their number.
std::pair<int64_t, int64_t> OwnElements(EngineHandle& handle, int32_t index) {
  return handle.Run([id = static_cast<ParamId>(index)](const Engine& engine) {
    const Layout& layout = engine.layout();
    return std::pair(layout.owner(id) * layout[id].shard_numel, layout.Owned(id));
  });
}

std::optional<StepState> StepGroups(
    EngineHandle& handle,
    const std::vector<std::pair<Hyperparameters, std::vector<int32_t>>>& given, bool objects,
    uint64_t digest, bool keep) {
  std::vector<ParamGroup> groups;
  groups.reserve(given.size());
  for (const auto& [hyper, indices] : given) groups.push_back({hyper, ToIds(indices)});
  return handle.Run(
      [&](Engine& engine) { return engine.StepIfAgreed(groups, objects, digest, keep); });
}

// The memory of a weight whose unit is held. It keeps nothing alive, so it can be used again
// whenever the unit lies in the same place.
py::capsule Borrow(EngineHandle& handle, int32_t index) {
  const auto id = static_cast<ParamId>(index);
  const Buffer whole = handle.Run([id](Engine& engine) -> absl::StatusOr<Buffer> {
    SHARDLINE_ASSIGN_OR_RETURN(Buffer held, engine.weights().Acquire(id));
    SHARDLINE_RETURN_IF_ERROR(engine.weights().Release(id));
    return held;
  });
  return ToDlpack({whole.data(), whole.size(), std::make_shared<char>()}, handle.device());
}

void Agree(EngineHandle& handle, const std::optional<std::string>& error, bool bad_input,
           const std::string& label) {
  const auto code = bad_input ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kInternal;
  const absl::Status own = error.has_value() ? absl::Status(code, *error) : absl::OkStatus();
  handle.Run([&](Engine& engine) { return engine.group().Agree(own, label); });
}

void DefineUpdate(py::module_& module) {
  py::enum_<Algorithm>(module, "Algorithm")
      .value("ADAM", Algorithm::kAdam)
      .value("ADAMW", Algorithm::kAdamW)
      .value("SGD", Algorithm::kSgd)
      .value("LION", Algorithm::kLion)
      .value("ASSIGN", Algorithm::kAssign);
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
      .def_readwrite("nesterov", &Hyperparameters::nesterov)
      .def_readwrite("zero_sign", &Hyperparameters::zero_sign);
  py::class_<StepState>(module, "StepState")
      .def_readonly("loss_scale", &StepState::loss_scale)
      .def_readwrite("gradient_norm", &StepState::gradient_norm)
      .def_readonly("gradient_scale", &StepState::gradient_scale)
      .def_readonly("skipped", &StepState::skipped)
      .def_readonly("futile_skips", &StepState::futile_skips);
}

}  // namespace

void DefineEngine(py::module_& module, py::class_<EngineHandle>& engine) {
  DefineUpdate(module);
  py::register_local_exception<OutOfMemory>(module, "OutOfMemoryError",
                                            py::module_::import("torch").attr("OutOfMemoryError"));
  engine.def("begin_forward", Bind(&Engine::BeginForward))
      .def("begin_backward", Bind(&Engine::BeginBackward))
      .def("reduce", Bind(&Engine::Reduce))
      .def("end_backward", Bind(&Engine::EndBackward))
      .def("step", StepGroups)
      .def("discard_gradients", Bind(&Engine::DiscardGradients))
      .def("finish_update", Bind(&Engine::FinishUpdate))
      .def("stop_training", Bind(&Engine::StopTraining))
      .def("abandon", Bind(&Engine::Abandon))
      .def("take_notices", Bind(&Engine::TakeNotices))
      .def("loss_scale", Bind(&Engine::loss_scale))
      .def("sharded", ShardedFlags)
      .def("travels_as_codes", TravelsAsCodes)
      .def("shares", Shares)
      .def("owner_ranks", OwnerRanks)
      .def("own_elements", OwnElements)
      .def("call_of", &EngineHandle::CallOf)
      .def("close", &EngineHandle::Close);
  engine.def("set_initial_value", Bind(&WeightAccess::SetInitialValue))
      .def("acquire", Bind(&WeightAccess::Acquire))
      .def("acquire_for", Bind(&WeightAccess::AcquireFor))
      .def("release", Bind(&WeightAccess::Release))
      .def("hold_unit", Bind(&WeightAccess::HoldUnit))
      .def("release_unit", Bind(&WeightAccess::ReleaseUnit))
      .def("borrow", Borrow)
      .def("begin_call", Bind(&WeightAccess::BeginCall))
      .def("end_call", Bind(&WeightAccess::EndCall))
      .def("join", Bind(&WeightAccess::Join))
      .def("keep_within", Bind(&WeightAccess::KeepWithin))
      .def("end_keeping", Bind(&WeightAccess::EndKeeping))
      .def("begin_write", Bind(&WeightAccess::BeginWrite))
      .def("end_write", Bind(&WeightAccess::EndWrite))
      .def("commit_writes", Bind(&WeightAccess::CommitWrites));
  engine.def("preview_step", Bind(&ValueAccess::PreviewStep))
      .def("set_clipping", Bind(&ValueAccess::SetClipping))
      .def("set_gradient_factor", Bind(&ValueAccess::SetGradientFactor))
      .def("read_squares", Bind(&ValueAccess::ReadSquares))
      .def("set_passes", Bind(&ValueAccess::SetPasses))
      .def("set_coalescing", Bind(&ValueAccess::SetCoalescing))
      .def("settle_gradients", Bind(&ValueAccess::SettleGradients))
      .def("take_arrivals", Bind(&ValueAccess::TakeArrivals))
      .def("drop_gradient", Bind(&ValueAccess::DropGradient))
      .def("gather", Bind(&ValueAccess::Gather))
      .def("read_gradient", Bind(&ValueAccess::ReadGradient))
      .def("write_gradient", Bind(&ValueAccess::WriteGradient))
      .def("set_next_weight", Bind(&ValueAccess::SetNextWeight))
      .def("read_master", Bind(&ValueAccess::ReadMaster))
      .def("read_state", Bind(&ValueAccess::ReadState))
      .def("write_state", Bind(&ValueAccess::WriteState))
      .def("read_steps", Bind(&ValueAccess::ReadSteps))
      .def("write_steps", Bind(&ValueAccess::WriteSteps));
  py::enum_<Parking::Part>(module, "Part")
      .value("WEIGHT_SHARDS", Parking::Part::kWeightShards)
      .value("MASTERS", Parking::Part::kMasters)
      .value("MOMENTS", Parking::Part::kMoments)
      .value("GRADIENTS", Parking::Part::kGradients)
      .value("BUCKETS", Parking::Part::kBuckets);
  engine.def("park", Bind(&Parking::Park))
      .def("unpark", Bind(&Parking::Unpark))
      .def("free_whole_weights", Bind(&Parking::FreeWholeWeights))
      .def("allocate_whole_weights", Bind(&Parking::AllocateWholeWeights));
  engine.def("broadcast", Bind(&EngineGroup::Broadcast))
      .def("sum_for", Bind(&EngineGroup::SumFor))
      .def("exchange", Bind(&EngineGroup::Exchange))
      .def("agree", Agree)
      .def("symmetric_shortfall", Bind(&EngineGroup::symmetric_shortfall));
}

}  // namespace shardline
