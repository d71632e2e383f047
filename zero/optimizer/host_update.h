#ifndef SHARDLINE_ZERO_OPTIMIZER_HOST_UPDATE_H_
#define SHARDLINE_ZERO_OPTIMIZER_HOST_UPDATE_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/kernels/jobs.h"
#include "core/kernels/step_state.h"
#include "zero/state/context.h"
#include "zero/tiers/location.h"

namespace shardline {

// Updates shards with the host's kernels, wherever their arrays rest.
//
// An array in host memory is updated in place. Any other streams through a ring of pinned chunks,
// on three threads: while one chunk is updated, the next is read and the last is written.
class HostUpdate {
 public:
  enum Array : uint8_t { kGradient, kWeight, kMaster, kFirstMoment, kSecondMoment, kArrays };
  using Addresses = std::array<char*, kArrays>;

  // An UpdateJob whose arrays may be anywhere.
  struct Job {
    Hyperparameters hyper;
    std::array<DType, kArrays> dtypes = {};
    int64_t first = 0;  // In the parameter.
    int64_t count = 0;
    int64_t steps = 0;  // Before this one.
    std::array<Location, kArrays> arrays;

    // The kernel's job for the `elements` from `begin` on, which are at `data`, without its step
    // count.
    UpdateJob At(const Addresses& data, int64_t begin, int64_t elements) const;
    // As UpdateJob's.
    bool counts_steps() const;
  };

  // Allocates the ring and starts the threads. `context` must outlive the result.
  static absl::StatusOr<std::unique_ptr<HostUpdate>> Create(const Context& context);

  // Queues the jobs, in their order and after `start`, an event of the device. Returns for each the
  // event after which its arrays are at rest again. The last update must have ended.
  std::vector<EventPtr> Start(std::span<const Job> jobs, const StepState& state, EventPtr start);

  // Drops the work that has not begun. Its events fail.
  void Cancel() { cancelled_ = true; }

 private:
  struct Chunk;

  explicit HostUpdate(const Context& context) : context_(context) {}

  bool IsStaged(const Location& array) const;
  // Adds as much of `job` from `begin` on as fits, and returns how much that is.
  int64_t Fill(Chunk& chunk, const Job& job, int64_t begin) const;
  EventPtr Launch(Chunk filled, const StepState& state);
  absl::Status Read(Chunk& chunk) const;
  absl::Status Write(const Chunk& chunk, EventPtr& copied) const;

  const Context& context_;
  std::vector<Buffer> memory_;
  std::array<EventPtr, Sizes::kUpdateChunks> free_;
  size_t next_ = 0;
  std::atomic<bool> cancelled_ = false;
  // Last, so that their work ends before the rest goes. The first two are the device's, and null on
  // a CPU.
  std::unique_ptr<Stream> downloads_;
  std::unique_ptr<Stream> uploads_;
  std::unique_ptr<Stream> reads_;
  std::unique_ptr<Stream> updates_;
  std::unique_ptr<Stream> writes_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_OPTIMIZER_HOST_UPDATE_H_
