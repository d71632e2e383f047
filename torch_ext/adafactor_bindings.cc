// Python's view of zero/adafactor.h.

#include <optional>
#include <tuple>
#include <vector>

#include "torch_ext/bindings.h"
#include "torch_ext/engine_methods.h"
#include "zero/adafactor.h"

namespace shardline {
namespace {

using OptionalCapsule = std::optional<pybind11::capsule>;
// The members of AdafactorParam.
using GivenAdafactorParam = std::tuple<int32_t, AdafactorRule, int64_t, int64_t, OptionalCapsule,
                                       OptionalCapsule, OptionalCapsule>;

void StepAdafactor(EngineHandle& handle, const std::vector<GivenAdafactorParam>& given) {
  const auto buffer = [&](const OptionalCapsule& capsule) {
    return capsule.has_value() ? FromDlpack(*capsule, handle.device()) : Buffer();
  };
  std::vector<AdafactorParam> params;
  params.reserve(given.size());
  for (const auto& [index, rule, height, width, rows, columns, rms] : given) {
    params.push_back({static_cast<ParamId>(index), rule, height, width, buffer(rows),
                      buffer(columns), buffer(rms)});
  }
  handle.Run([&](Engine& engine) { return engine.values().StepAdafactor(params); });
}

}  // namespace

void DefineAdafactor(pybind11::module_& module, pybind11::class_<EngineHandle>& engine) {
  using pybind11::arg;
  pybind11::class_<AdafactorRule>(module, "AdafactorRule")
      .def(pybind11::init<float, float, float, float, float, float, float, float, float, float,
                          bool>(),
           arg("gradient_scale"), arg("intake"), arg("epsilon"), arg("least_mean"),
           arg("most_gain"), arg("clip"), arg("rate"), arg("least_rms"), arg("shrink"),
           arg("decay"), arg("relative"));
  engine.def("step_adafactor", StepAdafactor);
}

}  // namespace shardline
