#ifndef SHARDLINE_TORCH_EXT_BINDINGS_H_
#define SHARDLINE_TORCH_EXT_BINDINGS_H_

#include "pybind11/pybind11.h"

namespace shardline {

class EngineHandle;

// Each adds to the extension module what the file of its name binds, as aio_bindings.cc for
// DefineAio. shardline/_native.pyi declares the result. They run once, at import, with the GIL.
void DefineAio(pybind11::module_& module);
void DefineComm(pybind11::module_& module);
void DefineInitStore(pybind11::module_& module);
void DefineSwap(pybind11::module_& module);
void DefineGraphOps(pybind11::module_& module);
void DefineStart(pybind11::module_& module);
// These also add methods to Python's class Engine.
void DefineEngine(pybind11::module_& module, pybind11::class_<EngineHandle>& engine);
void DefineTransfers(pybind11::class_<EngineHandle>& engine);
void DefineAdafactor(pybind11::module_& module, pybind11::class_<EngineHandle>& engine);
void DefinePlans(pybind11::module_& module, pybind11::class_<EngineHandle>& engine);
void DefineCheckpoints(pybind11::module_& module, pybind11::class_<EngineHandle>& engine);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_BINDINGS_H_
