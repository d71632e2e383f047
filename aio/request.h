#ifndef SHARDLINE_AIO_REQUEST_H_
#define SHARDLINE_AIO_REQUEST_H_

#include <cstdint>
#include <memory>

#include "aio/file.h"
#include "aio/future.h"
#include "aio/operation.h"
#include "core/device/buffer.h"

namespace shardline {

// One Read, Write or Sync.
struct Request {
  // A range of the request, which one operation moves unless it comes up short.
  struct Range {
    int64_t start = 0;
    int64_t bytes = 0;
    bool direct = false;
    bool bounced = false;  // Direct, but its memory is not aligned.
  };

  // The cut from `start`: up to the next page, or whole pages, or the rest.
  Range RangeAt(int64_t start, int64_t most_bytes, int64_t most_bounced_bytes) const;

  // Whether the result depends on this running after `earlier`.
  bool Follows(const Request& earlier) const;

  Operation::Kind kind;
  std::shared_ptr<File> file;
  int64_t offset;
  Buffer memory;
  std::shared_ptr<Future> future;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_REQUEST_H_
