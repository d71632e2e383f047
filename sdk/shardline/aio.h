// Asynchronous reads and writes between files and host memory, on io_uring or threads.

#ifndef SHARDLINE_SDK_SHARDLINE_AIO_H_
#define SHARDLINE_SDK_SHARDLINE_AIO_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardline/core.h"

namespace shardline::sdk {

struct IoOptions {
  // The most bytes in one operation, and the most operations that a worker has in flight.
  int64_t block_size = int64_t{1} << 20;
  int queue_depth = 32;
  // Workers, which share the blocks of each request.
  int intra_op_parallelism = 1;
  // How long a request may make no progress.
  double timeout_s = 600;
};

// A read, write or sync that is under way. Dropping it does not stop it. Thread-safe.
class Request {
 public:
  virtual ~Request() = default;

  // Whether it has ended, with or without an error. It does not wait.
  virtual bool Done() const = 0;
  // Waits for its end. An error names the file, the offset and the cause. After a missed deadline
  // the kernel may still touch the memory, whose owner is kept until then.
  virtual Status Wait() const = 0;
};

// Any offset, size and address will do; multiples of 4,096 bypass the page cache. Requests run side
// by side, except that a later one waits for an earlier one whose bytes it shares. Thread-safe.
class File {
 public:
  // The modes that write create a missing file, and never shorten one.
  enum class Mode : uint8_t { kRead, kWrite, kReadWrite };

  virtual ~File() = default;

  // The file's length in bytes.
  virtual Result<int64_t> Size() const = 0;
  // Each starts to move the whole buffer, which must stay valid until the request is done. All
  // errors come from Request::Wait. Reading past the end is one.
  virtual std::unique_ptr<Request> Read(int64_t offset, Buffer to) = 0;
  virtual std::unique_ptr<Request> Write(int64_t offset, Buffer from) = 0;
  // Makes the earlier writes durable, and the file's name.
  virtual std::unique_ptr<Request> Sync() = 0;
};

// Its threads end when it and its files are gone, which waits for their requests. Thread-safe.
class SHARDLINE_API Io {
 public:
  // Starts the workers.
  static Result<std::unique_ptr<Io>> Create(const IoOptions& options = {});
  virtual ~Io() = default;

  // Only its user may open a new file.
  virtual Result<std::unique_ptr<File>> Open(const std::string& path, File::Mode mode) = 0;
  // The memory that moves fastest.
  virtual Result<Buffer> AllocatePinned(int64_t bytes) = 0;
  // A sentence for each fallback from io_uring or O_DIRECT that no earlier call has returned.
  virtual std::vector<std::string> TakeNotices() = 0;
};

}  // namespace shardline::sdk

#endif  // SHARDLINE_SDK_SHARDLINE_AIO_H_
