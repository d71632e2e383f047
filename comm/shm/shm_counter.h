#ifndef SHARDLINE_COMM_SHM_SHM_COUNTER_H_
#define SHARDLINE_COMM_SHM_SHM_COUNTER_H_

#include <atomic>
#include <chrono>
#include <cstdint>

namespace shardline {

// A count in shared memory that other processes can wait for. It starts as zeros, and wraps around.
//
// A waiter counts itself as a sleeper before it reads the value, and Wake reads the sleepers after
// the value has changed. So no wake-up is lost, and Wake makes no system call while nobody sleeps.
class alignas(64) ShmCounter {
 public:
  uint32_t value() const { return value_; }
  // True from `target` until 2^31 beyond it.
  bool Reached(uint32_t target) const { return static_cast<int32_t>(value_ - target) >= 0; }

  // Returns the new count. It wakes nobody.
  uint32_t Add(uint32_t amount) { return value_ += amount; }
  // Ends all naps. Call it after Add.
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
