#ifndef SHARDLINE_CORE_KERNELS_JOBS_H_
#define SHARDLINE_CORE_KERNELS_JOBS_H_

#include <cstdint>

#include "core/kernels/dtype.h"
#include "core/kernels/host_device.h"

// What the kernels are asked to do. All pointers are to device memory, all arithmetic is fp32,
// and no two jobs of one launch write the same memory.

namespace shardline {

// Norms are summed over blocks of this many elements, counted from the start of a parameter.
// Shards and buckets are cut between blocks, so cutting does not change a block's sum.
constexpr int64_t kBlockElements = 64;

// to = scale * from, or with `add`, to += scale * from. A null `from` stands for zeros.
// That is done for `rows` rows of `count` elements, whose starts are a stride apart.
struct ConvertJob {
  Elements from;
  Elements to;
  int64_t count = 0;
  float scale = 1;
  bool add = false;
  int rows = 1;
  int64_t from_stride = 0;  // In elements.
  int64_t to_stride = 0;
};

// to = scale * (row 0 + row 1 + ...), summed in that order, or with `add`, to += that.
// With `in_order` the sum starts from `to`, or from 0, and `scale` must be 1. So its bits depend
// only on the order of all rows, and not on which of them came together.
// The sum of the squares of the result goes to `squares`, unless that is null. It is not finite if
// an element is not.
struct SumJob {
  Elements first_row;
  int64_t row_stride = 0;  // In elements.
  int rows = 1;
  float* to = nullptr;
  int64_t count = 0;
  float scale = 1;
  bool add = false;
  double* squares = nullptr;
  bool add_squares = false;
  bool in_order = false;
};

// Where a 16-bit weight is not its rounded master, someone wrote it: the master takes its value.
struct RefreshJob {
  Elements weight;
  float* master = nullptr;
  int64_t count = 0;
};

// The rule by which an UpdateJob changes a weight.
enum class Algorithm : uint8_t {
  kAdam,
  kAdamW,
  kSgd,
  // The gradient's memory holds the new weight. Needs SGD's default settings.
  kAssign
};

// One parameter group's settings, with torch.optim's meanings.
struct Hyperparameters {
  Algorithm algorithm = Algorithm::kAdamW;
  double learning_rate = 1e-3;
  double weight_decay = 0;
  bool maximize = false;
  // Adam and AdamW.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  bool bias_correction = true;
  // SGD.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;

  SHARDLINE_HOST_DEVICE bool is_adam() const {
    return algorithm == Algorithm::kAdam || algorithm == Algorithm::kAdamW;
  }
};

// Refreshes, unscales, clips, updates and down-casts one shard in one pass.
struct UpdateJob {
  Hyperparameters hyper;
  const float* gradient = nullptr;
  Elements weight;
  float* master = nullptr;  // Null for a weight that is its own master, as all in fp32 are.
  // Both are in fp32, or both and the weight in bf16.
  Elements first_moment;     // Null for SGD without momentum.
  Elements second_moment;    // Null for SGD.
  int64_t* steps = nullptr;  // Counts the updates of the moments.
  int64_t count = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_KERNELS_JOBS_H_
