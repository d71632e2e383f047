#ifndef SHARDLINE_TORCH_EXT_DLPACK_H_
#define SHARDLINE_TORCH_EXT_DLPACK_H_

#include "core/buffer.h"
#include "pybind11/pybind11.h"

// Memory crosses to and from torch as DLPack capsules, which carry ownership and need none of
// torch's headers. Both functions need the GIL.

namespace shardline {

// Takes over a contiguous CPU tensor.
Buffer FromDlpack(const pybind11::capsule& capsule);

// A one-dimensional uint8 tensor that keeps `buffer` alive.
pybind11::capsule ToDlpack(Buffer buffer);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_DLPACK_H_
