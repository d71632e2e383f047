#ifndef SHARDLINE_ZERO_ADAFACTOR_H_
#define SHARDLINE_ZERO_ADAFACTOR_H_

#include <cstdint>

#include "core/device/buffer.h"
#include "core/kernels/adafactor_job.h"
#include "zero/layout/param_id.h"

namespace shardline {

// One parameter of ValueAccess::StepAdafactor. Its state is the caller's: in fp32, on the device,
// whole, and the same on all ranks.
struct AdafactorParam {
  ParamId id;
  AdafactorRule rule;
  // The last two dimensions. For a vector or a scalar, the number of elements and 1.
  int64_t height = 1;
  int64_t width = 1;
  Buffer row_factors;
  Buffer column_factors;  // Empty for a vector or a scalar.
  Buffer weight_rms;      // Empty, or one element that gets the old weight's root mean square.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_ADAFACTOR_H_
