#ifndef SHARDLINE_CORE_KERNELS_ADAFACTOR_JOB_H_
#define SHARDLINE_CORE_KERNELS_ADAFACTOR_JOB_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "core/kernels/dtype.h"
#include "core/kernels/host_device.h"

// Adafactor on flat shards. A tensor is a stack of matrices, and keeps a running mean of the
// squared gradient for each row and for each column: its factors. A shard may begin and end within
// a row. A vector or a scalar is one column, and has only the factors of its rows.

namespace shardline {

// The constants of one parameter's step. The new weight is
//
//   weight * (shrink - decay * size) - size * update / max(1, RMS(update) / clip)
//
// where `size` is `rate`, times max(RMS(weight), least_rms) if it is `relative`, and `update` is
// the gradient over the root of (its row's factor * its column's factor / the rows' mean factor).
struct AdafactorRule {
  float gradient_scale = 1;
  float intake = 1;      // This step's share in the factors.
  float epsilon = 0;     // Is added to the gradient's squares.
  float least_mean = 0;  // Of the rows' factors.
  float most_gain = 0;   // The most that the update may be of the gradient.
  float clip = 1;
  float rate = 0;
  float least_rms = 0;
  float shrink = 1;
  float decay = 0;
  bool relative = true;
};

// The passes of a step, in their order. Each does units of work that are independent of each
// other, and all sums have a fixed order.
enum class AdafactorStage : uint8_t {
  // These leave the shard's part in `sums`, which starts as zeros.
  kRows,     // For each own row: the squares of the gradient.
  kStrips,   // For each column of each own strip: the same, into the scratch memory.
  kColumns,  // For each column of each own matrix: the sum of its strips.
  kWeights,  // For each own row: the squares of the weight, into the scratch memory.
  kWeightTotal,
  // These need `sums` of the whole tensor.
  kFactors,  // For each factor: advances it. A column's sum becomes the column's gain.
  kMeans,    // For each matrix: the mean of its rows' factors, into the scratch memory.
  // These leave the shard's part in `update_squares`.
  kUpdates,  // For each own row, into the scratch memory.
  kUpdateTotal,
  // It needs `update_squares` of the whole tensor.
  kWrite,  // For each own row: replaces the gradient by the new weight.
};

// The elements from `begin` to before `end`.
struct Interval {
  int64_t begin;
  int64_t end;

  constexpr int64_t size() const { return end - begin; }
};

// One shard. Rows, strips and columns are counted through all matrices of the tensor.
struct AdafactorJob {
  // Columns are summed over strips of this many rows first, so that tall matrices keep all threads
  // busy, and lose little to rounding.
  static constexpr int64_t kStripRows = 256;

  AdafactorRule rule;
  int64_t matrices = 1;
  int64_t height = 1;
  int64_t width = 1;
  Interval own = {};  // Within the tensor. The next three arrays have only these elements.
  float* gradient = nullptr;
  Elements weight;
  const float* master = nullptr;  // As in UpdateJob.
  float* row_factors = nullptr;
  float* column_factors = nullptr;  // Null for a vector.
  float* weight_rms = nullptr;      // Gets a copy, unless it is null.
  float* sums = nullptr;            // Of each row, of each column, and of the weight.
  float* update_squares = nullptr;
  float* scratch = nullptr;  // For each matrix, each own row, and each column of each own strip.

  constexpr bool factored() const { return column_factors != nullptr; }
  constexpr int64_t rows() const { return matrices * height; }
  constexpr int64_t columns() const { return matrices * width; }
  constexpr int64_t strips_of_matrix() const { return (height - 1) / kStripRows + 1; }
  constexpr int64_t StripOf(int64_t row) const {
    return row / height * strips_of_matrix() + row % height / kStripRows;
  }

  // Those of which the shard has an element.
  constexpr Interval own_rows() const { return Covering(width); }
  constexpr Interval own_matrices() const { return Covering(height * width); }
  constexpr Interval own_strips() const {
    if (own.size() == 0 || !factored()) return {};
    return {StripOf(own_rows().begin), StripOf(own_rows().end - 1) + 1};
  }
  constexpr Interval Covering(int64_t length) const {
    return own.size() == 0 ? Interval{} : Interval{own.begin / length, (own.end - 1) / length + 1};
  }
  // The own rows of a strip, and the own columns of a row.
  constexpr Interval RowsOf(int64_t strip) const {
    const int64_t top = strip / strips_of_matrix() * height;
    const int64_t first = top + strip % strips_of_matrix() * kStripRows;
    return {std::max(first, own_rows().begin),
            std::min(std::min(first + kStripRows, top + height), own_rows().end)};
  }
  constexpr Interval ColumnsOf(int64_t row) const {
    return {std::max<int64_t>(own.begin - row * width, 0), std::min(own.end - row * width, width)};
  }

  constexpr int64_t sum_floats() const { return rows() + columns() + 1; }
  constexpr float* column_sums() const { return sums + rows(); }
  constexpr float* weight_squares() const { return column_sums() + columns(); }

  constexpr int64_t scratch_floats() const {
    return matrices + own_rows().size() + own_strips().size() * width;
  }
  constexpr float* means() const { return scratch; }
  constexpr float* row_totals() const { return scratch + matrices; }
  constexpr float* strip_sums() const { return row_totals() + own_rows().size(); }

  // How many units of work a stage has, and the most terms that one has.
  struct Work {
    int64_t units;
    int64_t terms;
  };
  constexpr Work WorkOf(AdafactorStage stage) const {
    using enum AdafactorStage;
    if (stage == kStrips)
      return {own_strips().size() * width, std::min(height, int64_t{kStripRows})};
    if (stage == kColumns) {
      return {factored() ? own_matrices().size() * width : 0, strips_of_matrix()};
    }
    if (stage == kFactors) return {rows() + columns(), 1};
    if (stage == kMeans) return {factored() ? matrices : 0, height};
    if (stage == kWeightTotal || stage == kUpdateTotal) return {1, own_rows().size()};
    return {own_rows().size(), width};
  }
};

struct AdafactorPass {
  AdafactorStage stage;
  std::vector<AdafactorJob> jobs;
};

// What one thread of the host takes at a time.
struct AdafactorPiece {
  AdafactorStage stage;
  const AdafactorJob* job;
  Interval units;
};

// Whether the terms of a unit lie next to each other, so that vectors or threads may share them.
constexpr bool RunsAlongMemory(AdafactorStage stage) {
  using enum AdafactorStage;
  return stage != kStrips && stage != kColumns && stage != kFactors;
}

// The rest is the arithmetic on single factors. adafactor_rules.inc has that on elements.

SHARDLINE_HOST_DEVICE float RootMean(const AdafactorJob& job, float squares) {
  return sqrtf(squares / static_cast<float>(job.rows() * job.width));
}

// The unit of kColumns.
SHARDLINE_HOST_DEVICE void SumStrips(const AdafactorJob& job, int64_t unit) {
  const int64_t matrix = job.own_matrices().begin + unit / job.width;
  const int64_t column = unit % job.width;
  const Interval own = job.own_strips();
  const int64_t end = std::min(own.end, (matrix + 1) * job.strips_of_matrix());
  const float* strips = job.strip_sums() + column;
  double sum = 0;
  for (int64_t strip = std::max(own.begin, matrix * job.strips_of_matrix()); strip < end; ++strip) {
    sum += strips[(strip - own.begin) * job.width];
  }
  job.column_sums()[matrix * job.width + column] = static_cast<float>(sum);
}

// The unit of kFactors.
SHARDLINE_HOST_DEVICE void AdvanceFactor(const AdafactorJob& job, int64_t unit) {
  const auto advance = [&](float& factor, int64_t terms) {
    const float mean = job.sums[unit] / static_cast<float>(terms) + job.rule.epsilon;
    return factor = fmaf(job.rule.intake, mean, (1 - job.rule.intake) * factor);
  };
  if (unit < job.rows()) {
    advance(job.row_factors[unit], job.width);
  } else if (job.factored()) {
    job.sums[unit] = 1 / sqrtf(advance(job.column_factors[unit - job.rows()], job.height));
  } else {
    job.sums[unit] = 1;
  }
  if (unit == 0 && job.weight_rms != nullptr)
    *job.weight_rms = RootMean(job, *job.weight_squares());
}

// An element's update is its gradient times its row's gain and its column's. The product of the
// factors themselves would underflow where both are as small as epsilon.
SHARDLINE_HOST_DEVICE float RowGain(const AdafactorJob& job, int64_t row) {
  const float mean = job.factored() ? fmaxf(job.means()[row / job.height], job.rule.least_mean) : 1;
  return 1 / sqrtf(job.row_factors[row] / mean);
}

// The new weight is `shrink` times the old one, less `rate` times the update.
struct AdafactorStride {
  float shrink;
  float rate;
};

SHARDLINE_HOST_DEVICE AdafactorStride StrideOf(const AdafactorJob& job) {
  const AdafactorRule& rule = job.rule;
  float size = rule.rate;
  if (rule.relative) size *= fmaxf(RootMean(job, *job.weight_squares()), rule.least_rms);
  const float excess = RootMean(job, *job.update_squares) / rule.clip;
  return {rule.shrink - rule.decay * size, size / fmaxf(excess, 1)};
}

// Keeps the sum of the terms of a unit that runs along memory.
SHARDLINE_HOST_DEVICE void KeepSum(const AdafactorJob& job, AdafactorStage stage, int64_t unit,
                                   double sum) {
  using enum AdafactorStage;
  const auto value = static_cast<float>(sum);
  if (stage == kRows) job.sums[job.own_rows().begin + unit] = value;
  if (stage == kWeights || stage == kUpdates) job.row_totals()[unit] = value;
  if (stage == kWeightTotal) *job.weight_squares() = value;
  if (stage == kUpdateTotal) *job.update_squares = value;
  if (stage == kMeans) job.means()[unit] = value / static_cast<float>(job.height);
}

}  // namespace shardline

#endif  // SHARDLINE_CORE_KERNELS_ADAFACTOR_JOB_H_
