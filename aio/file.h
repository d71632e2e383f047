#ifndef SHARDLINE_AIO_FILE_H_
#define SHARDLINE_AIO_FILE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "aio/notices.h"
#include "aio/operation.h"
#include "aio/system_calls.h"
#include "core/base/file_descriptor.h"

namespace shardline {

// An open file, which Io gives out. Thread-safe.
//
// It is open twice. Whole pages move through a descriptor with O_DIRECT. The parts of pages at the
// ends of a request go through the page cache, where the kernel merges them with their neighbours.
class File {
 public:
  // The modes that write create a missing file, and never shorten one.
  enum class Mode : uint8_t { kRead, kWrite, kReadWrite };

  // What FileOpener has found.
  struct Parts {
    std::string name;
    std::string directory;  // That holds its name, if that may be new.
    FileDescriptor cached{-1};
    FileDescriptor direct{-1};  // Missing where it is refused.
    struct stat status = {};
  };

  // For FileOpener. A fallback to the page cache is reported in `notices`.
  File(Parts parts, std::shared_ptr<SystemCalls> calls, std::shared_ptr<Notices> notices);

  // For errors: the path in quotes, or a description.
  const std::string& name() const { return parts_.name; }

  // The present length in bytes.
  absl::StatusOr<int64_t> Size() const;

  // Takes disk space for the range, and lengthens the file to hold it. Its bytes stay as they are,
  // and new ones are zeros. No write to the range may be in flight.
  absl::Status Reserve(int64_t offset, int64_t bytes);

  // Gives the range's space back, where the file system can. Its bytes become unspecified.
  absl::Status Discard(int64_t offset, int64_t bytes);

  // A hint before a long write. File systems run direct writes that lengthen a file one at a time.
  void Lengthen(int64_t offset, int64_t bytes);

  // Whether whole pages bypass the page cache.
  bool is_direct() const { return is_direct_; }

  // The rest is for this module.

  int fd(bool direct) const { return direct ? parts_.direct.get() : parts_.cached.get(); }
  // Equal for two Files exactly if they are the same file.
  std::pair<dev_t, ino_t> identity() const { return {parts_.status.st_dev, parts_.status.st_ino}; }

  // Such as "write 8 bytes at offset 0 of 'x'".
  std::string Describe(Operation::Kind kind, int64_t offset, int64_t bytes) const;
  // Fails with kInvalidArgument if either is negative or their sum overflows. It ignores the
  // length.
  absl::Status CheckRange(int64_t offset, int64_t bytes) const;

  // Sends all later I/O through the page cache, with a notice.
  void DisableDirect(int error);

  // Makes the file's name durable.
  absl::Status SyncName();

 private:
  std::string Describe(std::string_view verb, int64_t offset, int64_t bytes) const;
  absl::Status ReserveByWriting(int64_t offset, int64_t bytes);
  void NoteLength(int64_t bytes);

  const Parts parts_;
  const std::shared_ptr<SystemCalls> calls_;
  const std::shared_ptr<Notices> notices_;
  std::atomic<bool> is_direct_;
  std::atomic<bool> name_is_durable_;
  std::atomic<int64_t> known_length_;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_FILE_H_
