#ifndef SHARDLINE_AIO_SETTINGS_H_
#define SHARDLINE_AIO_SETTINGS_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "aio/options.pb.h"

namespace shardline {

// IoOptions, checked and with the defaults filled in.
struct IoSettings {
  // Fails with kInvalidArgument, naming the option. The block size is rounded up to whole pages.
  static absl::StatusOr<IoSettings> From(const IoOptions& options);

  int64_t block_bytes;
  int depth;
  bool single_submit;
  bool overlap;
  int workers;
  IoOptions::Backend backend;
  absl::Duration timeout;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_SETTINGS_H_
