#ifndef SHARDLINE_CORE_DEVICE_KERNELS_H_
#define SHARDLINE_CORE_DEVICE_KERNELS_H_

#include <cstdint>
#include <vector>

#include "core/device/stream.h"
#include "core/kernels/jobs.h"
#include "core/kernels/step_state.h"

namespace shardline {

struct AdafactorPass;  // See core/kernels/adafactor_job.h.

// A device's multi-tensor kernels. Each call queues its work on `stream`; the memory must stay
// valid until that work is done.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // Either side may be host memory. Unless that is pinned, the call may wait for the stream.
  virtual void Copy(Stream& stream, const void* from, void* to, int64_t bytes) = 0;
  // Sets each of the `bytes` bytes of device memory at `to` to `byte`.
  virtual void Fill(Stream& stream, void* to, uint8_t byte, int64_t bytes) = 0;

  // Copies, scales or adds arrays, in any pair of types, as ConvertJob describes.
  virtual void Convert(Stream& stream, std::vector<ConvertJob> jobs) = 0;
  // Adds rows in fp32, and sums the result's squares, as SumJob describes.
  virtual void Sum(Stream& stream, std::vector<SumJob> jobs) = 0;
  // Takes writes to a 16-bit weight into its master, as RefreshJob describes.
  virtual void Refresh(Stream& stream, RefreshJob job) = 0;

  // Adds the squares of `values`, which start a block, to an exact sum: see exact_sum.h.
  virtual void AddSquares(Stream& stream, const float* values, int64_t count, double* limbs) = 0;

  // *total = values[0] + values[stride] + ..., in an order that depends only on `count`.
  virtual void Total(Stream& stream, const double* values, int64_t count, int64_t stride,
                     double* total) = 0;

  // Runs DecideStep. A step is never applied after the stream has failed.
  virtual void Decide(Stream& stream, const double* squares, StepRules rules, StepState* state) = 0;

  // Changes nothing if `state` says that the step is skipped.
  virtual void Update(Stream& stream, std::vector<UpdateJob> jobs, const StepState* state) = 0;

  // Runs one of the passes of an Adafactor step.
  virtual void Adafactor(Stream& stream, const AdafactorPass& pass) = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_DEVICE_KERNELS_H_
