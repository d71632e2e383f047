#ifndef SHARDLINE_TORCH_EXT_PYTHON_NETWORK_H_
#define SHARDLINE_TORCH_EXT_PYTHON_NETWORK_H_

#include <memory>

#include "comm/collective/network.h"
#include "pybind11/pybind11.h"

namespace shardline {

// Adapts the Network of shardline/_job/gloo.py. Creating it needs the GIL. Its methods
// must be called without it.
std::unique_ptr<Network> MakePythonNetwork(pybind11::object network);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_PYTHON_NETWORK_H_
