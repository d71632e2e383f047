#ifndef SHARDLINE_COMM_SHM_SHM_COUNTER_H_
#define SHARDLINE_COMM_SHM_SHM_COUNTER_H_

#include <atomic>
#include <chrono>
#include <cstdint>

namespace shardline {

// A count in shared memory that other processes can wait for. It starts as zeros, and wraps around.
class alignas(64) ShmCounter {
 public:
  uint32_t value() const { return value_; }
  bool Reached(uint32_t target) const { return static_cast<int32_t>(value_ - target) >= 0; }

  // Returns the new count. It wakes nobody.
  uint32_t Add(uint32_t amount) { return value_ += amount; }
  void Wake();

  // Each returns whether the count has reached `target`. A nap lasts WaitHook::kNap at most.
  bool Spin(uint32_t target, std::chrono::nanoseconds time) const;
  bool Nap(uint32_t target);

 private:
  std::atomic<uint32_t> value_;
  std::atomic<uint32_t> sleepers_;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_SHM_COUNTER_H_
