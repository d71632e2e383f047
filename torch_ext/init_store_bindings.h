#ifndef SHARDLINE_TORCH_EXT_INIT_STORE_BINDINGS_H_
#define SHARDLINE_TORCH_EXT_INIT_STORE_BINDINGS_H_

#include "pybind11/pybind11.h"

namespace shardline {

// Adds InitStore to the extension module.
void DefineInitStore(pybind11::module_& module);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_INIT_STORE_BINDINGS_H_
