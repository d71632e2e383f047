#ifndef SHARDLINE_TORCH_EXT_TORCH_PROFILER_H_
#define SHARDLINE_TORCH_EXT_TORCH_PROFILER_H_

#include <memory>

#include "zero/state/ranges.h"

namespace shardline {

// torch.profiler, and whatever else takes torch's ranges, such as emit_nvtx. torch must be loaded.
//
// Its functions are looked up at run time. Those for spans are not in torch's stable ABI, so with a
// release that lacks one the result takes no spans. It is null if even ranges cannot be opened.
std::unique_ptr<Profiler> MakeTorchProfiler();

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_TORCH_PROFILER_H_
