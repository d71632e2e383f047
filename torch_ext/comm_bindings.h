#ifndef SHARDLINE_TORCH_EXT_COMM_BINDINGS_H_
#define SHARDLINE_TORCH_EXT_COMM_BINDINGS_H_

#include "pybind11/pybind11.h"

namespace shardline {

// Adds Connection, Channel and Mailbox to the extension module.
void DefineComm(pybind11::module_& module);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_COMM_BINDINGS_H_
