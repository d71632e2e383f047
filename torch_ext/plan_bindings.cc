#include <array>
#include <optional>
#include <string>
#include <utility>

#include "core/base/cpu_count.h"
#include "core/base/usable_memory.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "torch_ext/bindings.h"
#include "torch_ext/engine_methods.h"
#include "torch_ext/python_options.h"
#include "zero/planner/planner.h"
#include "zero/profile/probe.h"

namespace shardline {
namespace {

namespace py = pybind11;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

py::dict ToDict(const Message& message);

// `index` is -1 for a field that does not repeat. Enums become their names.
py::object ToObject(const Message& message, const FieldDescriptor* field, int index) {
  using Reflection = google::protobuf::Reflection;
  const Reflection& reflection = *message.GetReflection();
  const auto get = [&](auto one, auto repeated) -> decltype(auto) {
    return index < 0 ? (reflection.*one)(message, field)
                     : (reflection.*repeated)(message, field, index);
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return py::int_(get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32));
    case FieldDescriptor::CPPTYPE_INT64:
      return py::int_(get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return py::float_(get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble));
    case FieldDescriptor::CPPTYPE_BOOL:
      return py::bool_(get(&Reflection::GetBool, &Reflection::GetRepeatedBool));
    case FieldDescriptor::CPPTYPE_STRING:
      return py::str(get(&Reflection::GetString, &Reflection::GetRepeatedString));
    case FieldDescriptor::CPPTYPE_ENUM:
      return py::str(std::string(get(&Reflection::GetEnum, &Reflection::GetRepeatedEnum)->name()));
    default:
      return ToDict(index < 0 ? reflection.GetMessage(message, field)
                              : reflection.GetRepeatedMessage(message, field, index));
  }
}

py::dict ToDict(const Message& message) {
  py::dict fields;
  for (int number = 0; number < message.GetDescriptor()->field_count(); ++number) {
    const FieldDescriptor* field = message.GetDescriptor()->field(number);
    const py::str name(std::string(field->name()));
    if (!field->is_repeated()) {
      fields[name] = ToObject(message, field, -1);
      continue;
    }
    py::list items;
    for (int index = 0; index < message.GetReflection()->FieldSize(message, field); ++index) {
      items.append(ToObject(message, field, index));
    }
    fields[name] = items;
  }
  return fields;
}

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
      .def("sample_memory", with_planning([](Planning& p) { p.tracer().Sample(); }))
      .def("start_timeline", with_planning([](Planning& p) { p.timeline().Start(); }))
      .def("stop_timeline", [](EngineHandle& handle) {
        return ToDict(handle.Run([](Engine& given) { return given.planning().timeline().Stop(); }));
      });
}

}  // namespace shardline
