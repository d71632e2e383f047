#ifndef SHARDLINE_ZERO_VALUE_ACCESS_H_
#define SHARDLINE_ZERO_VALUE_ACCESS_H_

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "zero/engine_group.h"
#include "zero/engine_parts.h"

namespace shardline {

struct AdafactorParam;  // See zero/adafactor.h.

// The facet of an Engine that reads and writes gradients and optimizer state, as fp32.
//
// A read returns a copy: of all elements with `whole`, which is collective, and otherwise of this
// rank's, which is empty if it owns none. A write keeps this rank's elements, so all ranks must
// write the same. Every call but Gather waits for an update on the host, and fails after
// Engine::StopTraining.
//
// An optimizer of the caller's calls PreviewStep, reads gradients and masters, gives each new
// weight to SetNextWeight, and then calls Engine::Step with Algorithm::kAssign.
class ValueAccess {
 public:
  using State = Optimizer::State;

  ValueAccess(EngineParts& parts, EngineGroup& group) : parts_(parts), group_(group) {}

  // Collective. Completes the reduction of the window's gradients, and returns the norm, the factor
  // and the skip that Engine::Step would come to now. The loss scale stays as it is.
  absl::StatusOr<StepState> PreviewStep();
  // Turns the clipping of later steps off or on, for a caller that has clipped the gradients.
  absl::Status SetClipping(bool clips);
  // Has later steps take every gradient times `factor`, which is above 0. That costs no pass over
  // them. Reads and writes of gradients do not heed it.
  absl::Status SetGradientFactor(double factor);

  // Between windows. Replaces EngineOptions.passes, by which reproducible mode divides. Plans and
  // the budget's buffers still go by the first value.
  absl::Status SetPasses(int passes);
  // Ends the backward pass. As RoundScheduler::set_coalesces. At stages 2 and 3, the sums take a
  // whole fp32 gradient until the window ends.
  absl::Status SetCoalescing(bool coalesces);

  // Completes the reduction of the window's gradients so far. That is collective, unless they are
  // settled: it is complete already, as after a window's last pass.
  absl::Status SettleGradients();
  // Returns the parameters that got a gradient since the last call, and whether the gradients are
  // settled. If they are, those of the other ranks are included.
  absl::StatusOr<std::pair<std::vector<int32_t>, bool>> TakeArrivals();

  // Settles the gradients. Returns one, which still carries the loss scale, or an empty buffer if
  // no rank has one.
  absl::StatusOr<Buffer> ReadGradient(ParamId id, bool whole);
  // Settles the gradients. Returns for each of `ids` the sum of the squares of this rank's
  // elements, which the reduction has left, and waits for the compute stream. Not in reproducible
  // mode.
  absl::StatusOr<std::vector<double>> ReadSquares(const std::vector<int32_t>& ids);
  // Settles the gradients. Replaces this rank's elements of one, and their part in the norm.
  absl::Status WriteGradient(ParamId id, const Buffer& own);
  // Ends the backward pass. The parameter has no gradient afterwards, if all ranks drop it.
  absl::Status DropGradient(ParamId id);
  // After PreviewStep. Replaces this rank's elements of a gradient by `own`, which the weight
  // is to become, and leaves the norm as it is. The compute stream reads `own`.
  absl::Status SetNextWeight(ParamId id, const Buffer& own);
  // Collective, after PreviewStep. Does the same with Adafactor's new weights, and advances the
  // factors. That takes two all-reduces, whatever the number of parameters.
  absl::Status StepAdafactor(std::span<const AdafactorParam> params);

  // Returns what the next update would start from: the master weight, with the caller's writes to
  // the weight, or the weight itself if it has no master.
  absl::StatusOr<Buffer> ReadMaster(ParamId id, bool whole);
  // Returns a master or a moment. A moment that no update has made yet is created, as zeros.
  absl::StatusOr<Buffer> ReadState(ParamId id, State state, bool whole);
  // `values` are all elements with `whole`, and otherwise this rank's. Rounds to the stored dtype.
  // Writing the master of a weight that has none does nothing.
  absl::Status WriteState(ParamId id, State state, const Buffer& values, bool whole);

  // The number of updates of the parameter's moments. Both may wait for the compute stream.
  absl::StatusOr<int64_t> ReadSteps(ParamId id);
  absl::Status WriteSteps(ParamId id, int64_t steps);

  // Collective. Joins every owner's `own`, which has an element of `width` bytes for each of its
  // elements of the parameter.
  absl::StatusOr<Buffer> Gather(ParamId id, const Buffer& own, int64_t width,
                                const std::string& label);

 private:
  using Fill = absl::FunctionRef<absl::Status(const Buffer& own)>;

  absl::Status Check(ParamId id);
  absl::Status CheckOwn(ParamId id, const Buffer& own, int64_t width) const;
  // `fill` writes this rank's elements of the copy.
  absl::StatusOr<Buffer> Assemble(ParamId id, const std::string& label, int64_t width, bool whole,
                                  Fill fill);
  // The same for fp32 values that the engine holds.
  absl::StatusOr<Buffer> CopyOut(ParamId id, const char* what, bool whole, Fill fill);
  // Between this rank's elements in fp32 and an array of them at rest, whose type is `dtype`.
  absl::Status Load(ParamId id, const Location& from, DType dtype, const Buffer& to);
  absl::Status Store(ParamId id, Elements from, const Location& to, DType dtype);
  absl::Status LoadState(ParamId id, State state, const Buffer& to);
  Mover& mover() { return *parts_.tiers.state().mover; }

  EngineParts& parts_;
  EngineGroup& group_;
  const Context& context_ = parts_.context;
  const Layout& layout_ = parts_.layout;
  Buffer squares_;  // The host's copy.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_VALUE_ACCESS_H_
