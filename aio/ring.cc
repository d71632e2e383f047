#include "aio/ring.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <numeric>
#include <utility>

#include "absl/memory/memory.h"
#include "aio/disk_error.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<std::unique_ptr<Ring>> Ring::Create(int entries,
                                                   std::shared_ptr<SystemCalls> calls) {
  // From Linux 5.19, a completion need not interrupt a thread that is busy copying.
  io_uring_params params = {.flags = IORING_SETUP_COOP_TASKRUN};
  int fd = calls->RingSetup(entries, params);
  if (fd == -EINVAL) {
    params = {};
    fd = calls->RingSetup(entries, params);
  }
  if (fd < 0) return DiskError("set up io_uring", -fd);
  auto ring = absl::WrapUnique(new Ring());
  ring->calls_ = std::move(calls);
  ring->fd_ = FileDescriptor(fd);
  // With it come one mapping for both queues, and reads and writes without an iovec.
  if ((params.features & IORING_FEAT_RW_CUR_POS) == 0) {
    return DiskError("use the io_uring of a Linux before 5.6", ENOSYS);
  }
  SHARDLINE_RETURN_IF_ERROR(ring->Attach(params));

  // A sandbox may allow the setup and nothing else.
  io_uring_prep_nop(io_uring_get_sqe(ring->get()));
  const int result = ring->Enter(1);
  if (io_uring_cq_ready(ring->get()) != 1) {
    return DiskError("submit to io_uring", result < 0 ? -result : EIO);
  }
  io_uring_cq_advance(ring->get(), 1);
  return ring;
}

absl::StatusOr<Buffer> Ring::Map(int64_t offset, int64_t bytes) {
  void* data = nullptr;
  const int result = calls_->RingMap(fd(), offset, bytes, data);
  if (result < 0) return DiskError("map io_uring's queues", -result);
  return Buffer(data, bytes, std::shared_ptr<void>(data, [bytes](void* at) { munmap(at, bytes); }));
}

absl::Status Ring::Attach(const io_uring_params& params) {
  const size_t queue_bytes =
      std::max(params.sq_off.array + params.sq_entries * sizeof(unsigned),
               params.cq_off.cqes + params.cq_entries * sizeof(io_uring_cqe));
  const size_t entry_bytes = params.sq_entries * sizeof(io_uring_sqe);
  SHARDLINE_ASSIGN_OR_RETURN(queues_, Map(IORING_OFF_SQ_RING, static_cast<int64_t>(queue_bytes)));
  SHARDLINE_ASSIGN_OR_RETURN(entries_, Map(IORING_OFF_SQES, static_cast<int64_t>(entry_bytes)));
  const auto word = [this](unsigned offset) { return queues_.Slice(offset, 0).as<unsigned>(); };
  ring_.sq = {.khead = word(params.sq_off.head),
              .ktail = word(params.sq_off.tail),
              .array = word(params.sq_off.array),
              .sqes = entries_.as<io_uring_sqe>(),
              .ring_mask = params.sq_entries - 1,
              .ring_entries = params.sq_entries};
  ring_.cq = {.khead = word(params.cq_off.head),
              .ktail = word(params.cq_off.tail),
              .cqes = queues_.Slice(params.cq_off.cqes, 0).as<io_uring_cqe>(),
              .ring_mask = params.cq_entries - 1,
              .ring_entries = params.cq_entries};
  ring_.flags = params.flags;
  ring_.features = params.features;
  std::iota(ring_.sq.array, ring_.sq.array + params.sq_entries, 0);
  return absl::OkStatus();
}

int Ring::Enter(unsigned wait_for) {
  io_uring_smp_store_release(ring_.sq.ktail, ring_.sq.sqe_tail);
  return calls_->RingEnter(fd(), io_uring_sq_ready(&ring_), wait_for, IORING_ENTER_GETEVENTS);
}

// The kernel reads entries only within Enter.
std::vector<uint64_t> Ring::Withdraw() {
  std::vector<uint64_t> withdrawn;
  while (io_uring_sq_ready(&ring_) > 0) {
    withdrawn.push_back(ring_.sq.sqes[--ring_.sq.sqe_tail & ring_.sq.ring_mask].user_data);
  }
  io_uring_smp_store_release(ring_.sq.ktail, ring_.sq.sqe_tail);
  return withdrawn;
}

}  // namespace shardline
