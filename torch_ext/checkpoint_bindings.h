#ifndef SHARDLINE_TORCH_EXT_CHECKPOINT_BINDINGS_H_
#define SHARDLINE_TORCH_EXT_CHECKPOINT_BINDINGS_H_

#include "pybind11/pybind11.h"
#include "torch_ext/engine_handle.h"

namespace shardline {

// Adds checkpoints' files to the extension module, and the methods about them to `engine`.
void DefineCheckpoints(pybind11::module_& module, pybind11::class_<EngineHandle>& engine);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_CHECKPOINT_BINDINGS_H_
