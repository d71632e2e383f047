#ifndef SHARDLINE_ZERO_PROFILE_TRACER_H_
#define SHARDLINE_ZERO_PROFILE_TRACER_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>

#include "zero/layout/param_id.h"
#include "zero/layout/plan.pb.h"
#include "zero/profile/timeline.h"
#include "zero/state/context.h"

namespace shardline {

// All that the process has allocated in the device's memory, up to a constant. On a GPU that
// includes the engine's own. Memory that is freed but stays taken may count until `restart`.
using MemoryGauge = std::function<int64_t(bool restart)>;

// Measures what the caller does between the engine's calls.
//
// While it profiles, or a timeline is recorded, the calls wait for the compute stream at both ends.
// Otherwise it only looks at the memory, twice in a pass.
class Tracer {
 public:
  // A call of the engine, whose time is not the caller's.
  class Call {
   public:
    Call(Tracer& tracer, std::string_view name);
    Call(const Call&) = delete;
    ~Call();

   private:
    Tracer& tracer_;
    const std::string_view name_;
    const bool outermost_;
    double begin_ = 0;
  };

  Tracer(const Context& context, TimelineRecorder& timeline)
      : context_(context), timeline_(timeline) {}

  // Without one, activations count as nothing.
  void SetGauge(MemoryGauge gauge) { gauge_ = std::move(gauge); }

  // Turns profiling on or off, and drops the traces so far.
  void SetProfiling(bool on);
  bool profiling() const { return profiling_; }

  // While it profiles: looks at the memory now too. Otherwise it sees only that of the events.
  void Sample();

  // These four come within a Call. BeginForward starts the pass's events anew, and notes the memory
  // above which activations are counted.
  void BeginForward();
  // While it profiles, adds an event with the caller's time since the last one.
  void Record(Trace::Event::Kind kind, ParamId id);
  // Notes how much memory the forward pass has left allocated.
  void BeginBackward();
  // Completes the pass's trace. `movable_bytes` is what the pass offered for offload.
  void EndBackward(int64_t movable_bytes);

  // Since the last call: the fastest of the passes that were like the last, if one was profiled.
  // It has the largest memory of any.
  std::optional<Trace> TakeTrace();
  // Since the last call: the most that was allocated when a backward pass began.
  int64_t TakeHeldBytes();
  // Since the last call: the most that a pass has offered for offload.
  int64_t TakeMovableBytes();

 private:
  bool watches() const { return profiling_ || timeline_.recording(); }
  int64_t Allocated(bool restart = false) const;

  const Context& context_;
  TimelineRecorder& timeline_;
  MemoryGauge gauge_;
  bool profiling_ = false;
  int depth_ = 0;
  double left_ = 0;     // When the last call ended.
  double seconds_ = 0;  // The caller's, since the last event.
  // What Sample has taken in this pass, and when it may look again if that is much.
  double sampled_seconds_ = 0;
  double pause_end_ = 0;
  std::optional<int64_t> base_;
  bool saw_forward_ = false;  // Since the last backward pass.
  int64_t held_ = 0;
  int64_t movable_ = 0;
  Trace current_;
  std::optional<Trace> last_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PROFILE_TRACER_H_
