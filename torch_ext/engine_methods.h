#ifndef SHARDLINE_TORCH_EXT_ENGINE_METHODS_H_
#define SHARDLINE_TORCH_EXT_ENGINE_METHODS_H_

#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>

#include "pybind11/pybind11.h"
#include "pybind11/stl.h"
#include "torch_ext/dlpack.h"
#include "torch_ext/engine_handle.h"

namespace shardline {

// What a method's argument or result of type T is in Python.
template <typename T>
struct Converter {
  using Python = T;
  static T In(T value, DLDevice /*device*/) { return value; }
  static T Out(T value, DLDevice /*device*/) { return value; }
};

template <>
struct Converter<ParamId> {
  using Python = int32_t;
  static ParamId In(int32_t index, DLDevice /*device*/) { return static_cast<ParamId>(index); }
};

template <>
struct Converter<Buffer> {
  using Python = pybind11::capsule;
  static Buffer In(const Python& capsule, DLDevice device) { return FromDlpack(capsule, device); }
  static std::optional<Python> Out(Buffer buffer, DLDevice device) {
    return buffer ? std::optional(ToDlpack(std::move(buffer), device)) : std::nullopt;
  }
};

// The engine itself, or its facet of type Facet.
template <typename Facet>
Facet& FacetOf(Engine& engine) {
  return std::get<Facet&>(std::tie(engine, engine.weights(), engine.values(), engine.checkpoints(),
                                   engine.planning(), engine.parking(), engine.group()));
}

// Turns a method of Engine or of one of its facets into a method of Python's Engine.
template <typename Facet, typename Result, typename... Argument>
auto Bind(Result (Facet::*method)(Argument...)) {
  return [method](EngineHandle& handle, const Converter<std::decay_t<Argument>>::Python&... given) {
    const auto call = [method,
                       ... values = Converter<std::decay_t<Argument>>::In(given, handle.device())](
                          Engine& engine) { return (FacetOf<Facet>(engine).*method)(values...); };
    using Value = decltype(handle.Run(call));
    if constexpr (std::is_void_v<Value>) {
      handle.Run(call);
    } else {
      return Converter<Value>::Out(handle.Run(call), handle.device());
    }
  };
}

template <typename Facet, typename Result>
auto Bind(Result (Facet::*query)() const) {
  return [query](EngineHandle& handle) {
    return handle.Run([query](Engine& engine) { return (FacetOf<Facet>(engine).*query)(); });
  };
}

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_ENGINE_METHODS_H_
