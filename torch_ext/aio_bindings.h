#ifndef SHARDLINE_TORCH_EXT_AIO_BINDINGS_H_
#define SHARDLINE_TORCH_EXT_AIO_BINDINGS_H_

#include "pybind11/pybind11.h"

namespace shardline {

// Adds Io, GpuIo, IoFile and IoRequest to the extension module.
void DefineAio(pybind11::module_& module);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_AIO_BINDINGS_H_
