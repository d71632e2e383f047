#ifndef SHARDLINE_TORCH_EXT_PYTHON_CHANNEL_H_
#define SHARDLINE_TORCH_EXT_PYTHON_CHANNEL_H_

#include <memory>

#include "comm/channel.h"
#include "pybind11/pybind11.h"

namespace shardline {

// Adapts a Python object with `rank`, `size`, `abort()` and
// `run(kind, label, send, receive, root, average)`, whose buffers are memoryviews or None.
// Creating the channel needs the GIL. Its methods and destructor take the GIL themselves.
std::unique_ptr<Channel> MakePythonChannel(pybind11::object channel);

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_PYTHON_CHANNEL_H_
