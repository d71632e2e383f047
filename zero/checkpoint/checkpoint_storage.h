#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_STORAGE_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_STORAGE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "aio/options.pb.h"
#include "aio/system_calls.h"
#include "core/base/math.h"
#include "core/device/buffer.h"

namespace shardline {

// How a checkpoint's files are reached. Each save and load has an Io of its own, so that swapping
// does not queue behind it.
struct CheckpointStorage {
  static constexpr int64_t kLeastStagingBytes = 2 * kMiB;
  using Allocate = absl::FunctionRef<absl::StatusOr<Buffer>(int64_t, std::string_view purpose)>;
  using Account = std::function<absl::StatusOr<Buffer>(int64_t, std::string_view, Allocate)>;

  IoOptions io;
  std::shared_ptr<SystemCalls> calls = RealSystemCalls();
  // About the most host memory that the data passes through at once.
  int64_t staging_bytes = 32 * kMiB;
  // If it is set, a checkpoint in memory is allocated through it, so that it counts in a budget.
  Account account;
  // Ends the error for a directory that the ranks do not share.
  std::string unshared_hint;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_STORAGE_H_
