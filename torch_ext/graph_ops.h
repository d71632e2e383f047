#ifndef SHARDLINE_TORCH_EXT_GRAPH_OPS_H_
#define SHARDLINE_TORCH_EXT_GRAPH_OPS_H_

#include "pybind11/pybind11.h"

namespace shardline {

// Defines torch.ops.shardline, and adds GraphPort to the extension module.
void DefineGraphOps(pybind11::module_& module);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_GRAPH_OPS_H_
