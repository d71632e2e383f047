#ifndef SHARDLINE_ZERO_CHECKPOINT_MEMORY_FILE_H_
#define SHARDLINE_ZERO_CHECKPOINT_MEMORY_FILE_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/base/file_descriptor.h"
#include "core/device/buffer.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/checkpoint_storage.h"

namespace shardline {

// A file in memory, which holds one rank's share of one checkpoint. Another process may keep it
// after this one has ended. It stays mapped from one save to the next, so that only the first pays
// for its pages. One thread at a time may use it, but any may Read.
//
// Its first page says where the index is, and has its checksum. The shard files follow, and then
// the index. So a process that ends at any moment leaves a whole index or none.
class MemoryFile {
 public:
  static absl::StatusOr<std::shared_ptr<MemoryFile>> Open(const std::string& path);

  // Drops the index, and returns memory for `bytes` of shard files.
  absl::StatusOr<Buffer> Overwrite(int64_t bytes, const CheckpointStorage::Account& account);
  // Its offsets count from the start of that memory.
  absl::Status Commit(const MemoryIndex& index);

  // How long the last save that this object has committed took.
  absl::Duration duration() const { return duration_; }

  // Nothing if it has no whole one.
  std::optional<MemoryIndex> ReadIndex() const;
  absl::Status Read(int64_t offset, const Buffer& to) const;

 private:
  explicit MemoryFile(FileDescriptor file) : file_(std::move(file)) {}

  absl::StatusOr<Buffer> Map(int64_t bytes);

  const FileDescriptor file_;
  Buffer mapped_;
  std::chrono::steady_clock::time_point begun_;
  absl::Duration duration_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_MEMORY_FILE_H_
