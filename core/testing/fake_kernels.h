#ifndef SHARDLINE_CORE_TESTING_FAKE_KERNELS_H_
#define SHARDLINE_CORE_TESTING_FAKE_KERNELS_H_

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "core/testing/race_detector.h"

namespace shardline {

// A CUDA kernel for FakeGpu: the code of cuda_blocks.h, with loops for the grid and the threads.
struct FakeKernel {
  struct Work {
    std::vector<Access> accesses;
    std::function<void()> run;
  };

  const char* name;
  // Copies the argument, as a launch does.
  Work (*prepare)(const void* argument, int32_t blocks);
};

// Null if there is none.
const FakeKernel* FindFakeKernel(std::string_view name);

}  // namespace shardline

#endif  // SHARDLINE_CORE_TESTING_FAKE_KERNELS_H_
