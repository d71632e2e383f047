#ifndef SHARDLINE_CORE_CPU_VECTOR_OPS_H_
#define SHARDLINE_CORE_CPU_VECTOR_OPS_H_

#include <cstdint>
#include <vector>

#include "core/kernels/combine_job.h"
#include "core/kernels/jobs.h"

namespace shardline {

struct AdafactorPiece;  // See core/kernels/adafactor_job.h.

// The single-threaded loops of the CPU kernels, compiled for one instruction set.
struct VectorOps {
  // Each function does all of its job within the call, as the job's type describes it.
  const char* instruction_set;
  void (*convert)(const ConvertJob& job);
  // Returns the sum of squares, and leaves `job.squares` alone.
  double (*sum)(const SumJob& job);
  void (*refresh)(const RefreshJob& job);
  // `step` counts from 1. Leaves `job.steps` alone.
  void (*update)(const UpdateJob& job, float gradient_scale, int64_t step);
  void (*combine)(const CombineJob& job);
  void (*adafactor)(const AdafactorPiece& piece);
};

// The variants that this processor can run, the fastest first.
std::vector<VectorOps> SupportedVectorOps();

}  // namespace shardline

#endif  // SHARDLINE_CORE_CPU_VECTOR_OPS_H_
