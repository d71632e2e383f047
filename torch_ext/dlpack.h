#ifndef SHARDLINE_TORCH_EXT_DLPACK_H_
#define SHARDLINE_TORCH_EXT_DLPACK_H_

#include "core/device/buffer.h"
#include "dlpack/dlpack.h"
#include "pybind11/pybind11.h"

// Memory crosses to and from torch as DLPack capsules, which carry ownership and need none of
// torch's headers. Both functions need the GIL.

namespace shardline {

constexpr DLDevice kHostDevice = {kDLCPU, 0};

// Takes over a contiguous tensor, which must be on `device`.
Buffer FromDlpack(const pybind11::capsule& capsule, DLDevice device);

// A one-dimensional uint8 tensor that keeps `buffer` alive.
pybind11::capsule ToDlpack(Buffer buffer, DLDevice device);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_DLPACK_H_
