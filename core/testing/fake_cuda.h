#ifndef SHARDLINE_CORE_TESTING_FAKE_CUDA_H_
#define SHARDLINE_CORE_TESTING_FAKE_CUDA_H_

#include "core/cuda/cuda_api.h"
#include "core/testing/fake_gpu.h"

namespace shardline {

// The driver's functions over the process's FakeGpus. They have their real names, so a shared
// library of them can stand in for the driver.
CudaApi FakeCudaApi();

// The GPU whose context is current on this thread, or null.
FakeGpu* CurrentFakeGpu();

}  // namespace shardline

#endif  // SHARDLINE_CORE_TESTING_FAKE_CUDA_H_
