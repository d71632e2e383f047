#ifndef SHARDLINE_ZERO_PROFILE_TIMELINE_H_
#define SHARDLINE_ZERO_PROFILE_TIMELINE_H_

#include <atomic>
#include <memory>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "comm/collective/communicator.h"
#include "zero/layout/plan.pb.h"
#include "zero/state/ranges.h"

namespace shardline {

// On a clock that never goes back.
double NowSeconds();

// Collects what really happens, between Start and Stop. Thread-safe.
class TimelineRecorder {
 public:
  // Begins a timeline, whose times count from now.
  void Start();
  // Ends the recording, and returns its spans.
  Timeline Stop();
  bool recording() const { return recording_; }

  // The times are NowSeconds's.
  void Add(std::string_view lane, std::string_view name, double begin, double end);

 private:
  std::atomic<bool> recording_ = false;
  absl::Mutex mutex_;
  double start_ ABSL_GUARDED_BY(mutex_) = 0;
  Timeline timeline_ ABSL_GUARDED_BY(mutex_);
};

// `inner`, with each launch in `lane` of the recorder's timeline, and in a range.
std::unique_ptr<Communicator> Recorded(std::unique_ptr<Communicator> inner, std::string lane,
                                       std::shared_ptr<TimelineRecorder> recorder, Ranges& ranges);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PROFILE_TIMELINE_H_
