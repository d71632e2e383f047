#ifndef SHARDLINE_ZERO_STATE_RANGES_H_
#define SHARDLINE_ZERO_STATE_RANGES_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "core/device/stream.h"

namespace shardline {

// The profiler of the framework that calls the engine. It is used only on a thread that is in a
// call of the engine, where it can neither start nor stop.
class Profiler {
 public:
  // Work that has ended, on the thread that `lane` names.
  struct Span {
    std::string lane;
    std::string name;
    absl::Time begin;
    absl::Time end;
  };

  virtual ~Profiler() = default;

  // Whether it records this thread. It must be cheap.
  virtual bool active() const = 0;
  // Opens a range on this thread, and returns the function that closes it. What the thread queues
  // on a GPU meanwhile belongs to the range.
  virtual absl::AnyInvocable<void()> Open(const std::string& name) = 0;
  // Stands for the recording that Add would add to. Null if there is none that takes spans.
  virtual std::shared_ptr<void> recording() const = 0;
  virtual void Add(std::vector<Span> spans) = 0;
};

// Shows the engine's work in a Profiler. While none is active, a range costs one call of `active`.
//
// A profiler sees the caller's thread and the GPU, but not the engine's threads. Nor may those
// write to it, because the caller could stop it at that moment. So:
// 1. Two tasks around a thread's work note its times, and leave a span here.
// 2. At the end of each of its calls, the caller's thread delivers the spans so far, unless the
//    recording in which they were queued has ended.
class Ranges {
 public:
  // Lasts until it is destroyed.
  class [[nodiscard]] Range {
   public:
    explicit Range(absl::AnyInvocable<void()> close = nullptr) : close_(std::move(close)) {}
    Range(const Range&) = delete;
    ~Range() {
      if (close_ != nullptr) close_();
    }

   private:
    absl::AnyInvocable<void()> close_;
  };

  // Called only if a profiler is active.
  using Name = absl::FunctionRef<std::string()>;

  // As in "all_gather 512 B, the gather of 'fc.weight'".
  static std::string Sized(std::string_view what, int64_t bytes, std::string_view label = "");

  void SetProfiler(std::unique_ptr<Profiler> profiler) { profiler_ = std::move(profiler); }
  // Says that a stream of the device is a thread.
  void SetLane(const Stream& stream, std::string lane) { lanes_[&stream] = std::move(lane); }

  // For what the caller's thread does while the range lasts.
  Range OfCall(std::string_view name);
  // For what is queued meanwhile on a stream of the device. On a GPU, and for a profiler that takes
  // no spans, it is the range of the queueing.
  Range OnDevice(Stream& stream, Name name);
  // The same for a stream that is always a thread. It must be destroyed before this object.
  Range OnThread(Stream& thread, std::string_view lane, Name name);
  // For something of the caller's that ends now, and does not nest in its thread's other ranges.
  void AddEnded(std::string_view lane, std::string_view name, absl::Duration length);

  // Step 2 above.
  void Deliver();

 private:
  struct Waiting {
    std::weak_ptr<void> recording;
    Profiler::Span span;
  };

  bool active() const { return profiler_ != nullptr && profiler_->active(); }
  void Leave(Waiting waiting);

  std::unique_ptr<Profiler> profiler_;
  std::map<const Stream*, std::string> lanes_;
  std::atomic<bool> any_waiting_ = false;
  absl::Mutex mutex_;
  std::vector<Waiting> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_STATE_RANGES_H_
