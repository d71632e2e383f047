#include "aio/ring_buffers.h"

#include <liburing.h>

#include <algorithm>
#include <utility>

#include "core/base/math.h"

namespace shardline {
namespace {

constexpr int kEntries = 1024;
constexpr int64_t kMostEntryBytes = 1024 * kMiB;  // The kernel's limit.

}  // namespace

RingBuffers::RingBuffers(int ring, std::shared_ptr<SystemCalls> calls)
    : ring_(ring), calls_(std::move(calls)) {
  const std::vector<iovec> empty(kEntries);
  const io_uring_rsrc_register table = {.nr = kEntries,
                                        .data = reinterpret_cast<uintptr_t>(empty.data())};
  has_table_ = calls_->RingRegister(ring_, IORING_REGISTER_BUFFERS2, &table, sizeof(table)) >= 0;
}

bool RingBuffers::Set(int index, const Buffer& memory) {
  const iovec range = {memory.data(), static_cast<size_t>(memory.size())};
  const io_uring_rsrc_update2 update = {
      .offset = static_cast<unsigned>(index), .data = reinterpret_cast<uintptr_t>(&range), .nr = 1};
  return calls_->RingRegister(ring_, IORING_REGISTER_BUFFERS_UPDATE, &update, sizeof(update)) == 1;
}

void RingBuffers::Add(const Buffer& memory) {
  if (!has_table_) return;
  const absl::MutexLock lock(&mutex_);
  for (int64_t at = 0; at < memory.size(); at += kMostEntryBytes) {
    const Buffer part = memory.Slice(at, std::min(kMostEntryBytes, memory.size() - at));
    const auto index =
        static_cast<int>(std::ranges::find(entries_, 0, &Buffer::size) - entries_.begin());
    if (index == kEntries || !Set(index, part)) return;
    if (index == std::ssize(entries_)) entries_.emplace_back();
    entries_[index] = part;
  }
}

void RingBuffers::Remove(const Buffer& memory) {
  std::vector<Buffer> removed;  // Their owners' hooks run without the lock.
  const absl::MutexLock lock(&mutex_);
  for (int index = 0; index < std::ssize(entries_); ++index) {
    Buffer& entry = entries_[index];
    if (entry.size() == 0 || !Contains(memory, entry.data(), entry.size())) continue;
    Set(index, {});  // If this fails, the pages stay pinned until the entry is used again.
    removed.push_back(std::exchange(entry, {}));
  }
}

int RingBuffers::Find(const Operation& operation) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = std::ranges::find_if(entries_, [&](const Buffer& entry) {
    return entry.size() > 0 && Contains(entry, operation.data, operation.bytes);
  });
  return found == entries_.end() ? -1 : static_cast<int>(found - entries_.begin());
}

}  // namespace shardline
