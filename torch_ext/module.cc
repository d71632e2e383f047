// The extension module shardline._native. Its interface is described in _native.pyi.

#include "pybind11/pybind11.h"
#include "torch_ext/bindings.h"
#include "torch_ext/engine_handle.h"

PYBIND11_MODULE(_native, module) {
  shardline::DefineAio(module);
  shardline::DefineComm(module);
  shardline::DefineInitStore(module);
  shardline::DefineSwap(module);
  pybind11::class_<shardline::EngineHandle> engine(module, "Engine");
  shardline::DefineEngine(module, engine);
  shardline::DefineAdafactor(module, engine);
  shardline::DefineTransfers(engine);
  shardline::DefinePlans(module, engine);
  shardline::DefineCheckpoints(module, engine);
  shardline::DefineGraphOps(module);
  shardline::DefineStart(module);
}
