#include <array>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "core/base/cpu_count.h"
#include "core/base/usable_memory.h"
#include "torch_ext/bindings.h"
#include "torch_ext/engine_methods.h"
#include "torch_ext/python_options.h"
#include "zero/planner/planner.h"
#include "zero/profile/probe.h"

namespace shardline {
namespace {

namespace py = pybind11;

py::dict Forecasted(const std::string& text, bool choose_stage) {
  const auto request = Parse<PlanRequest>(text);
  const auto plan = [&] {
    const py::gil_scoped_release no_gil;
    return Unwrap(choose_stage ? ChooseStage(request) : MakePlan(request));
  };
  return ToDict(plan());
}

py::dict Report(EngineHandle& handle) {
  struct Facts {
    Forecast now;
    std::optional<Forecast> forecast;
    Machine machine;
    PerMemory<int64_t> peaks;
  };
  const Facts facts = handle.Run([](Engine& engine) {
    const Planning& planning = engine.planning();
    Facts found = {.peaks = planning.ledger().peaks()};
    *found.now.mutable_plan() = planning.plan();
    for (MemoryUse& use : planning.CurrentFootprint().List())
      *found.now.add_memory() = std::move(use);
    if (const Replanner* replanner = planning.replanner()) {
      found.forecast = replanner->forecast();
      found.machine = replanner->machine();
    }
    return found;
  });
  py::dict report;
  const py::dict now = ToDict(facts.now);
  report["plan"] = now["plan"];
  report["memory"] = now["memory"];
  report["peaks"] = py::make_tuple(facts.peaks.device, facts.peaks.host);
  report["forecast"] = facts.forecast ? py::object(ToDict(*facts.forecast)) : py::none();
  report["machine"] = ToDict(facts.machine);
  return report;
}

// Returns the bytes that training will take without activations, for each Tier.
std::array<int64_t, 3> PlannedBytes(EngineHandle& handle) {
  const Footprint all = Bind(&Planning::PlannedFootprint)(handle);
  return {all.memory.device.total(), all.memory.host.total(), all.disk.total()};
}

// gauge(peak) returns the bytes that are allocated: now, or with `peak` the most since the last
// call.
void SetMemoryGauge(EngineHandle& handle, py::function given) {
  const std::shared_ptr<py::function> gauge(new py::function(std::move(given)), [](auto* function) {
    const PyGILState_STATE state = PyGILState_Ensure();
    delete function;
    PyGILState_Release(state);
  });
  handle.Run([&](Engine& engine) {
    Tracer& tracer = engine.planning().tracer();
    tracer.SetGauge([gauge, &tracer](bool restart) {
      const bool peak = tracer.profiling() && !restart;
      const py::gil_scoped_acquire gil;
      return (*gauge)(peak).cast<int64_t>();
    });
  });
}

void AddEndedRange(EngineHandle& handle, const std::string& name, double seconds) {
  handle.Run([&](Engine& engine) {
    engine.planning().ranges().AddEnded("passes", name, absl::Seconds(seconds));
  });
}

}  // namespace

void DefinePlans(py::module_& module, py::class_<EngineHandle>& engine) {
  module.def("forecast", Forecasted);
  module.def("assumed_machine", [](bool on_host) { return ToDict(AssumedMachine(on_host)); });
  module.def("usable_cpus", [] { return UsableCpus(); });
  module.def("usable_memory", [] { return UsableMemory(); });

  const auto with_planning = [](auto call) {
    return [call](EngineHandle& handle) {
      return handle.Run([call](Engine& given) { return call(given.planning()); });
    };
  };
  engine.def("report", Report)
      .def("planned_footprint", PlannedBytes)
      .def("exceeds_limits", Bind(&Planning::exceeds_limits))
      .def("profiling", Bind(&Planning::profiling))
      .def("replan", Bind(&Planning::Replan))
      .def("drop_gathered", Bind(&Planning::DropGathered))
      .def("mark_atypical_step", Bind(&Planning::MarkAtypicalStep))
      .def("describe_memory", with_planning([](Planning& p) { return p.ledger().Describe(); }))
      .def("peaks", with_planning([](Planning& p) {
             return std::pair(p.peaks().gathered_bytes, p.peaks().waiting_gradient_bytes);
           }))
      .def("set_memory_gauge", SetMemoryGauge)
      .def("sample_memory", with_planning([](Planning& p) { p.tracer().Sample(); }))
      .def("add_ended_range", AddEndedRange)
      .def("start_timeline", with_planning([](Planning& p) { p.timeline().Start(); }))
      .def("stop_timeline", [](EngineHandle& handle) {
        return ToDict(handle.Run([](Engine& given) { return given.planning().timeline().Stop(); }));
      });
}

}  // namespace shardline
