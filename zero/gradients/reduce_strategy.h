#ifndef SHARDLINE_ZERO_GRADIENTS_REDUCE_STRATEGY_H_
#define SHARDLINE_ZERO_GRADIENTS_REDUCE_STRATEGY_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/device/buffer.h"
#include "core/kernels/dtype.h"
#include "zero/gradients/round_coder.h"
#include "zero/layout/rounds.h"
#include "zero/state/context.h"

namespace shardline {

// A strategy for bringing every rank's row of a bucket to the row's owner, within one shard group.
// It owns two buckets, so that one can be packed while the other travels.
class ReduceStrategy {
 public:
  static constexpr int kBuckets = Sizes::kBuckets;

  // Rows whose sum is the sum over the group of this rank's row.
  struct Rows {
    Elements first;
    int64_t stride;  // In elements.
    int count;
    double divided_by = 1;
    bool has_earlier = false;  // The sum has begun with what WriteEarlier gave.
  };

  // Queues a copy of the round's part of the shards, with zeros for those that have nothing yet,
  // into one row of fp32 on the reduce stream.
  using WriteEarlier = absl::FunctionRef<void(float* row)>;

  virtual ~ReduceStrategy() = default;

  // This rank's bucket `index`, below kBuckets. It is packed with one row for each owner.
  virtual Buffer bucket(int index) const = 0;

  // Whether buckets must be packed in fp32.
  virtual bool needs_fp32() const = 0;

  // Whether it can send rows from anywhere, and not only from a bucket.
  virtual bool takes_loose_rows() const = 0;

  // Null, unless buckets must be packed in their round's coded type. Then this rank's own row does
  // not travel, and is packed here, in fp32.
  virtual float* own_row(int /*index*/) const { return nullptr; }

  // Collective, on the reduce stream. The bucket holds `round` in `dtype`. Any `loose` rows stand
  // for the bucket's, one for each owner. The result is valid until Finish.
  virtual Rows Start(int index, std::vector<Piece> loose, DType dtype, const Round& round,
                     const std::string& label, WriteEarlier write_earlier) = 0;
  // Collective, on the reduce stream. After it, the bucket may be packed again.
  virtual void Finish(const std::string& label) = 0;
};

// Collective. Chooses the strategy from the options. `coder` must outlive the result.
absl::StatusOr<std::unique_ptr<ReduceStrategy>> MakeReduceStrategy(const Context& context,
                                                                   int domain,
                                                                   const RoundCoder& coder);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_GRADIENTS_REDUCE_STRATEGY_H_
