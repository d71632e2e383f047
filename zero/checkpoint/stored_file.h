#ifndef SHARDLINE_ZERO_CHECKPOINT_STORED_FILE_H_
#define SHARDLINE_ZERO_CHECKPOINT_STORED_FILE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "core/device/buffer.h"
#include "core/device/stream.h"

namespace shardline {

// One of a checkpoint's files, open for reading: on a disk, in memory or on another rank.
class StoredFile {
 public:
  virtual ~StoredFile() = default;

  virtual absl::StatusOr<int64_t> Size() const = 0;
  // As Io::Read. Any thread may call it.
  virtual EventPtr Read(int64_t offset, Buffer to) = 0;
};

// Opens the file that has this name in the manifest.
using OpenStoredFile =
    std::function<absl::StatusOr<std::shared_ptr<StoredFile>>(const std::string& name)>;

// Reads at most `most_bytes` from `offset` on, and waits for that.
absl::StatusOr<std::string> ReadStored(StoredFile& file, int64_t offset, int64_t most_bytes);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_STORED_FILE_H_
