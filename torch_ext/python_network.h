#ifndef SHARDLINE_TORCH_EXT_PYTHON_NETWORK_H_
#define SHARDLINE_TORCH_EXT_PYTHON_NETWORK_H_

#include <memory>

#include "comm/collective/network.h"
#include "pybind11/pybind11.h"

namespace shardline {

// Binds GlooLinks and ListInterfaces.
void DefineGlooLinks(pybind11::module_& module);

// A network over `links`, which is Python's GlooLinks. Only a failure takes the GIL, for `explain`,
// which is given a Failure as a dict and returns one as text.
std::unique_ptr<Network> MakePythonNetwork(const pybind11::object& links, pybind11::object explain);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_PYTHON_NETWORK_H_
