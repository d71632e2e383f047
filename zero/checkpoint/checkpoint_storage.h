#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_STORAGE_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_STORAGE_H_

#include <cstdint>
#include <memory>

#include "aio/options.pb.h"
#include "aio/system_calls.h"
#include "core/base/math.h"

namespace shardline {

// How a checkpoint's files are reached. Each save and load has an Io of its own, so that swapping
// does not queue behind it.
struct CheckpointStorage {
  static constexpr int64_t kLeastStagingBytes = 2 * kMiB;

  IoOptions io;
  std::shared_ptr<SystemCalls> calls = RealSystemCalls();
  // About the most host memory that the data passes through at once.
  int64_t staging_bytes = 32 * kMiB;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_STORAGE_H_
