#ifndef SHARDLINE_ZERO_OPTIMIZER_OPTIMIZER_STATE_H_
#define SHARDLINE_ZERO_OPTIMIZER_OPTIMIZER_STATE_H_

#include <array>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "core/kernels/jobs.h"
#include "zero/state/buffer_table.h"
#include "zero/state/context.h"
#include "zero/tiers/location.h"

namespace shardline {

// The optimizer's arrays for this rank's shards, in their tier, and its step counts. A parameter
// gets its arrays when it first needs them, so frozen and idle ones cost nothing.
class OptimizerState {
 public:
  enum class Array : uint8_t { kMaster, kFirstMoment, kSecondMoment };
  static constexpr std::array kArrays = {Array::kMaster, Array::kFirstMoment, Array::kSecondMoment};

  explicit OptimizerState(const Context& context);
  // Allocates the step counts, which start at zero. It must come before any other call.
  absl::Status Allocate();

  // Gives `ids` what an update with `hyper` needs.
  absl::Status Ensure(const Hyperparameters& hyper, std::span<const ParamId> ids);
  // Empty if an update with `hyper` does not use it.
  Location ForUpdate(const Hyperparameters& hyper, ParamId id, Array array) const;

  // The same for the caller's use, created if need be. Only 16-bit weights have masters.
  absl::StatusOr<Location> Locate(ParamId id, Array array);

  // The two halves of Locate. Find is empty for an array that has not been created.
  absl::Status Ensure(Array array, std::span<const ParamId> ids) {
    return TableOf(array).Ensure(ids);
  }
  Location Find(ParamId id, Array array) { return TableOf(array).Locate(id); }

  // The type of the array's elements, whether or not it has been created.
  DType TypeOf(ParamId id, Array array) { return TableOf(array).Type(id); }

  // Takes those of the parameter's arrays that exist to `tier`, and waits for the copies.
  absl::Status Move(ParamId id, Tier tier);

  // As BufferTable's methods, for one kind of array and for all.
  absl::Status Park(Array array, bool pinned) { return TableOf(array).Park(pinned); }
  absl::Status Unpark();

  // How often the parameter's moments have been updated. It is where the update runs: on the host
  // if the engine offloads.
  int64_t* steps(ParamId id);
  // For an engine that offloads. Copies the counts to the device on `stream`, and returns them
  // there.
  int64_t* UploadSteps(Stream& stream);
  // Both wait for the compute stream.
  absl::StatusOr<int64_t> ReadSteps(ParamId id);
  absl::Status WriteSteps(ParamId id, int64_t count);

 private:
  BufferTable& TableOf(Array array);

  const Context& context_;
  BufferTable masters_;
  BufferTable first_moments_;
  BufferTable second_moments_;
  Buffer device_steps_;
  Buffer staged_steps_;
  PerParam<int64_t> host_steps_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_OPTIMIZER_OPTIMIZER_STATE_H_
