#ifndef SHARDLINE_ZERO_VALUE_ACCESS_H_
#define SHARDLINE_ZERO_VALUE_ACCESS_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "zero/engine_group.h"
#include "zero/engine_parts.h"

namespace shardline {

// The facet of an Engine that reads and writes gradients and optimizer state, as fp32.
//
// A read returns a copy: of all elements with `whole`, which is collective, and otherwise of this
// rank's, which is empty if it owns none. A write takes all elements and keeps this rank's part, so
// all ranks must write the same. Every call waits for an update on the host, and fails after
// Engine::StopTraining.
//
// An optimizer of the caller's calls PreviewStep, reads gradients and masters, gives each change to
// SetSubtrahend, and then calls Engine::Step with Algorithm::kAssign.
class ValueAccess {
 public:
  using State = Optimizer::State;

  ValueAccess(EngineParts& parts, EngineGroup& group) : parts_(parts), group_(group) {}

  // Collective. Completes the reduction of the window's gradients, and returns the norm, the factor
  // and the skip that Engine::Step would come to now. The loss scale stays as it is.
  absl::StatusOr<StepState> PreviewStep();

  // Returns the reduced gradient, which still carries the loss scale, or an empty buffer if no rank
  // has one. With `whole` it completes the reduction first. Without, PreviewStep must have.
  absl::StatusOr<Buffer> ReadGradient(ParamId id, bool whole);
  // Collective. Completes the reduction, and replaces the gradient and its part in the norm.
  absl::Status WriteGradient(ParamId id, const Buffer& whole);
  // After PreviewStep. Replaces this rank's elements of a gradient by `own`, which is what the
  // weight is to lose, and leaves the norm as it is. Waits for the compute stream.
  absl::Status SetSubtrahend(ParamId id, const Buffer& own);

  // Returns what the next update would start from: the master weight, with the caller's writes to
  // the weight, or the weight itself if it has no master.
  absl::StatusOr<Buffer> ReadMaster(ParamId id, bool whole);
  // Collective. Returns all elements of a master or a moment. A moment that no update has made yet
  // is created, as zeros.
  absl::StatusOr<Buffer> ReadState(ParamId id, State state);
  // Rounds to the stored dtype. Writing the master of a weight that has none does nothing.
  absl::Status WriteState(ParamId id, State state, const Buffer& whole);

  // The number of updates of the parameter's moments. Both may wait for the compute stream.
  absl::StatusOr<int64_t> ReadSteps(ParamId id);
  absl::Status WriteSteps(ParamId id, int64_t steps);

 private:
  absl::Status Check(ParamId id);
  // `fill` writes this rank's elements of the copy.
  absl::StatusOr<Buffer> CopyOut(ParamId id, const char* what, bool whole,
                                 absl::FunctionRef<absl::Status(const Buffer& own)> fill);
  absl::Status LoadState(ParamId id, State state, const Buffer& to);
  Mover& mover() { return *parts_.tiers.state().mover; }

  EngineParts& parts_;
  EngineGroup& group_;
  const Context& context_ = parts_.context;
  const Layout& layout_ = parts_.layout;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_VALUE_ACCESS_H_
