#ifndef SHARDLINE_TORCH_EXT_CALL_MARK_H_
#define SHARDLINE_TORCH_EXT_CALL_MARK_H_

#include <atomic>
#include <cstdint>

#include "absl/cleanup/cleanup.h"

namespace shardline {

// Tells any thread which Python thread is inside an object whose calls run one at a time.
class CallMark {
 public:
  // The thread is inside for as long as the result lives.
  [[nodiscard]] auto Enter(uint64_t thread) {
    ++calls_;
    caller_ = thread;
    return absl::Cleanup([this] { caller_ = 0; });
  }

  // The number of the call that the thread is in, or 0.
  int64_t CallOf(uint64_t thread) const { return caller_ == thread ? calls_.load() : 0; }

 private:
  std::atomic<int64_t> calls_ = 0;
  std::atomic<uint64_t> caller_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_TORCH_EXT_CALL_MARK_H_
