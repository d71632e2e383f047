#ifndef SHARDLINE_ZERO_MEMORY_LEDGER_H_
#define SHARDLINE_ZERO_MEMORY_LEDGER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "core/device/buffer.h"
#include "core/device/device.h"
#include "zero/layout/layout.h"
#include "zero/memory/budget.h"
#include "zero/memory/memory_usage.h"

namespace shardline {

// Allocates the engine's memory and knows what it holds, so that it keeps to the budget and can
// explain running out. Copies that the caller asks for are outside the budget. Buffers may outlive
// it.
class Ledger {
 public:
  struct Source {
    absl::FunctionRef<absl::StatusOr<Buffer>(int64_t bytes, std::string_view purpose)> allocate;
    Memory memory = Memory::kDevice;
    int sharers = 1;  // The ranks that all get the same memory, of which each is charged its part.
  };

  // Messages name this rank by `job_rank`, its number in the job.
  Ledger(const Layout& layout, Device& device, Budget budget, int job_rank)
      : layout_(layout), device_(device), budget_(std::move(budget)), job_rank_(job_rank) {}

  // An error for lack of memory ends with Describe().
  absl::StatusOr<Buffer> Allocate(MemoryCategory category, int64_t bytes, std::string_view purpose);
  // The same with another source than the device.
  absl::StatusOr<Buffer> Allocate(MemoryCategory category, int64_t bytes, std::string_view purpose,
                                  const Source& source);

  // What the device holds, and the setting that would save the most.
  std::string Describe() const { return Describe(Memory::kDevice, MemoryCategory::kBuckets, 0); }
  PerMemory<MemoryUsage> held() const;
  // The most that counted against the budget at once.
  PerMemory<int64_t> peaks() const;
  // The budget less that peak.
  int64_t Headroom(Memory memory) const { return budget_[memory].bytes - peaks()[memory]; }

 private:
  struct Totals {
    absl::Mutex mutex;
    PerMemory<MemoryUsage> held ABSL_GUARDED_BY(mutex);
    PerMemory<int64_t> peaks ABSL_GUARDED_BY(mutex);
  };

  std::string Describe(Memory memory, MemoryCategory wanted, int64_t wanted_bytes) const;

  const Layout& layout_;
  Device& device_;
  const Budget budget_;
  const int job_rank_;
  const std::shared_ptr<Totals> totals_ = std::make_shared<Totals>();
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_MEMORY_LEDGER_H_
