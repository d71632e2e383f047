#include "aio/request.h"

#include <algorithm>

namespace shardline {
namespace {

bool Overlap(int64_t a, int64_t a_bytes, int64_t b, int64_t b_bytes) {
  return a < b + b_bytes && b < a + a_bytes;
}

}  // namespace

Request::Range Request::RangeAt(int64_t start, int64_t most_bytes,
                                int64_t most_bounced_bytes) const {
  const int64_t left = memory.size() - start;
  if (kind == Operation::Kind::kSync || !file->is_direct()) {
    return {start, std::min(left, most_bytes)};
  }
  const int64_t within_page = (offset + start) % kPageBytes;
  if (within_page != 0 || left < kPageBytes) {
    return {start, std::min(left, kPageBytes - within_page)};
  }
  const bool bounced = !IsPageAligned(memory.data() + start);
  const int64_t bytes =
      std::min(left - left % kPageBytes, bounced ? most_bounced_bytes : most_bytes);
  return {start, bytes, true, bounced};
}

bool Request::Follows(const Request& earlier) const {
  using enum Operation::Kind;
  const bool same_file = file->identity() == earlier.file->identity();
  if (kind == kSync || earlier.kind == kSync) return same_file && earlier.kind == kWrite;
  const int64_t bytes = memory.size();
  const int64_t earlier_bytes = earlier.memory.size();
  if (same_file && (kind == kWrite || earlier.kind == kWrite) &&
      Overlap(offset, bytes, earlier.offset, earlier_bytes)) {
    return true;
  }
  return (kind == kRead || earlier.kind == kRead) &&
         Overlap(reinterpret_cast<intptr_t>(memory.data()), bytes,
                 reinterpret_cast<intptr_t>(earlier.memory.data()), earlier_bytes);
}

}  // namespace shardline
