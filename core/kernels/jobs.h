#ifndef SHARDLINE_CORE_KERNELS_JOBS_H_
#define SHARDLINE_CORE_KERNELS_JOBS_H_

#include <cstdint>

#include "core/kernels/dtype.h"
#include "core/kernels/host_device.h"

// What the kernels are asked to do. All pointers are to device memory, all arithmetic is fp32,
// and no two jobs of one launch write the same memory.

namespace shardline {

// Stochastic rounding: a value goes up with the probability that makes its expectation right. The
// random number of an element is a function of `key` and of its index, which starts at `first`.
struct Dither {
  uint64_t key = 0;  // 0 rounds to nearest.
  int64_t first = 0;
};

// to = scale * from, or with `add`, to += scale * from. A null `from` stands for zeros.
// That is done for `rows` rows of `count` elements, whose starts are a stride apart.
// A coded `to` takes no `add`, and is rounded by `dither`, whose indices follow `from`.
struct ConvertJob {
  Elements from;
  Elements to;
  int64_t count = 0;
  float scale = 1;
  bool add = false;
  int rows = 1;
  int64_t from_stride = 0;  // In elements.
  int64_t to_stride = 0;
  Dither dither;

  // The job for one of its rows.
  SHARDLINE_HOST_DEVICE ConvertJob Row(int row) const {
    return {.from = from + row * from_stride,
            .to = to + row * to_stride,
            .count = count,
            .scale = scale,
            .add = add,
            .dither = {dither.key, dither.first + row * from_stride}};
  }

  // Whether block_rules.inc does it. Other jobs have faster loops of their own.
  bool goes_by_blocks() const { return IsCoded(from.dtype) || IsCoded(to.dtype); }
};

// to = scale * (row 0 + row 1 + ...), summed in that order, or with `add`, to += that.
// With `in_order` the sum starts from `to`, or from 0, and `scale` must be 1. So its bits depend
// only on the order of all rows, and not on which of them came together.
// The sum of the squares of the stored result goes to `squares`, unless that is null. It is not
// finite if an element is not.
struct SumJob {
  Elements first_row;
  int64_t row_stride = 0;  // In elements.
  int rows = 1;
  Elements to;  // In fp32 or bf16.
  int64_t count = 0;
  float scale = 1;
  bool add = false;
  double* squares = nullptr;
  bool add_squares = false;
  bool in_order = false;

  bool goes_by_blocks() const { return IsCoded(first_row.dtype) || to.dtype != DType::kFloat32; }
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
  kAssign,
  kLion,
};

// One parameter group's settings, with torch.optim's meanings.
struct Hyperparameters {
  Algorithm algorithm = Algorithm::kAdamW;
  double learning_rate = 1e-3;
  double weight_decay = 0;
  bool maximize = false;
  // Adam, AdamW and, for the betas, Lion.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  bool bias_correction = true;
  // SGD.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  // Lion: the sign that a direction of exactly zero is given, from -1 to 1.
  int8_t zero_sign = 0;

  SHARDLINE_HOST_DEVICE bool is_adam() const {
    return algorithm == Algorithm::kAdam || algorithm == Algorithm::kAdamW;
  }

  // How many moments the update keeps.
  SHARDLINE_HOST_DEVICE int moments() const {
    if (is_adam()) return 2;
    return algorithm == Algorithm::kLion || momentum != 0 ? 1 : 0;
  }
};

// Refreshes, unscales, clips, updates and down-casts one shard in one pass.
//
// Moments that are not in fp32, and a bf16 weight with no master, are rounded stochastically, so
// that a change of less than one rounding step is not lost. The random numbers depend only on the
// step count and on the element's index in its parameter.
struct UpdateJob {
  Hyperparameters hyper;
  Elements gradient;  // In fp32 or bf16.
  Elements weight;
  float* master = nullptr;   // Null for a weight that is its own master, as all in fp32 are.
  Elements first_moment;     // Null for SGD without momentum.
  Elements second_moment;    // Null for SGD and Lion.
  int64_t* steps = nullptr;  // Counts the updates of the moments.
  int64_t count = 0;
  int64_t first = 0;  // The first element's index in its parameter.

  SHARDLINE_HOST_DEVICE bool dithers_weight() const {
    return weight.dtype == DType::kBFloat16 && master == nullptr;
  }
  SHARDLINE_HOST_DEVICE bool counts_steps() const { return first_moment.data != nullptr; }
  // Its step count, or StepState::steps if it has none.
  SHARDLINE_HOST_DEVICE int64_t Step(uint32_t all_steps) const {
    return counts_steps() ? *steps : all_steps;
  }
  bool goes_by_blocks() const {
    return dithers_weight() || gradient.dtype != DType::kFloat32 ||
           first_moment.dtype != DType::kFloat32 || second_moment.dtype != DType::kFloat32;
  }
};

}  // namespace shardline

#endif  // SHARDLINE_CORE_KERNELS_JOBS_H_
