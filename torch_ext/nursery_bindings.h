#ifndef SHARDLINE_TORCH_EXT_NURSERY_BINDINGS_H_
#define SHARDLINE_TORCH_EXT_NURSERY_BINDINGS_H_

#include "pybind11/pybind11.h"

namespace shardline {

// Adds Nursery to the extension module.
void DefineNursery(pybind11::module_& module);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_NURSERY_BINDINGS_H_
