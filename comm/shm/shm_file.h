#ifndef SHARDLINE_COMM_SHM_SHM_FILE_H_
#define SHARDLINE_COMM_SHM_SHM_FILE_H_

#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "core/base/file_descriptor.h"
#include "core/device/buffer.h"

namespace shardline {

// Maps a file in memory piece by piece. Processes that ask for the same sizes get the same pieces.
class ShmFile {
 public:
  explicit ShmFile(FileDescriptor file) : file_(std::move(file)) {}

  // Maps the next `bytes`: zeros, whose pages are taken when they are first touched.
  absl::StatusOr<Buffer> Append(int64_t bytes, std::string_view purpose);

  // Takes the pages now, so that a lack of memory is an error and not a signal.
  absl::Status Reserve(int64_t offset, int64_t bytes, std::string_view purpose) const;

  // The offset of the next piece.
  int64_t size() const { return size_; }

 private:
  FileDescriptor file_;
  int64_t size_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_COMM_SHM_SHM_FILE_H_
