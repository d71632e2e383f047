#ifndef SHARDLINE_CORE_CPU_CPU_KERNELS_H_
#define SHARDLINE_CORE_CPU_CPU_KERNELS_H_

#include <memory>

#include "core/cpu/vector_ops.h"
#include "core/device/kernels.h"

namespace shardline {

// Kernels that spread `ops` over `threads` threads. Results do not depend on the thread count.
std::unique_ptr<Kernels> MakeCpuKernels(const VectorOps& ops, int threads);

}  // namespace shardline

#endif  // SHARDLINE_CORE_CPU_CPU_KERNELS_H_
