// Encodes gradients for their way between ranks, as zero_quantized_gradients asks.
//
// Values round stochastically. So the sum of many is unbiased, and an element that is far smaller
// than the largest of its block still moves its weight, on average. The random numbers depend on
// the step, the pass, the sender, the parameter and the element, and on nothing else. In particular
// they do not depend on how parameters are packed into rounds, which changes as the engine learns
// their order. So a resumed run rounds as the first would have. The parts of a mesh round alike,
// which keeps the weights that they have in common equal.

#ifndef SHARDLINE_ZERO_GRADIENTS_ROUND_CODER_H_
#define SHARDLINE_ZERO_GRADIENTS_ROUND_CODER_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/kernels/dtype.h"
#include "core/kernels/jobs.h"
#include "zero/layout/rounds.h"
#include "zero/state/context.h"

namespace shardline {

// Elements of a bucket, whose rows lie one after the other.
struct BucketRange {
  int64_t begin;
  int64_t end;

  int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  BucketRange Within(BucketRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

class RoundCoder {
 public:
  // Whose values are rounded. No two that are added up may be the same.
  struct Sender {
    enum class Kind : uint8_t { kRank, kHost, kReplica, kAllReplicas };
    Kind kind;
    int number = 0;
  };

  explicit RoundCoder(const Context& context) : context_(context) {}

  // Takes new random numbers. `step` is StepState::steps.
  void BeginPass(uint32_t step) {
    step_ = step;
    ++passes_;
  }
  void EndStep() { passes_ = 0; }

  // The type in which the round's gradients travel wherever they are not encoded.
  DType PlainType(const Round& round) const;

  // For the elements of a whole gradient from `first` on.
  Dither DitherFor(Sender sender, ParamId id, int64_t first) const;

  // The jobs that encode `range` of a bucket, whose first row is that of `first_owner`. `from` and
  // `to` hold only that range. They leave out the padding, whose garbage would spoil a scale.
  std::vector<ConvertJob> Encode(Sender sender, const Round& round, int first_owner,
                                 BucketRange range, Elements from, Elements to) const;

 private:
  const Context& context_;
  uint32_t step_ = 0;
  int64_t passes_ = 0;  // In this step.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_GRADIENTS_ROUND_CODER_H_
