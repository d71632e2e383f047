#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "aio/disk_error.h"
#include "aio/queue.h"
#include "aio/ring.h"
#include "aio/ring_buffers.h"
#include "core/base/file_descriptor.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

constexpr uint64_t kBellTag = ~uint64_t{0};

class UringQueue final : public Queue {
 public:
  UringQueue(int depth, std::shared_ptr<SystemCalls> calls, std::unique_ptr<Ring> ring,
             FileDescriptor bell)
      : calls_(std::move(calls)),
        ring_(std::move(ring)),
        bell_(std::move(bell)),
        buffers_(ring_->fd(), calls_),
        operations_(depth) {}

  void Push(int tag, const Operation& operation) override {
    Operation& op = operations_[tag] = operation;
    const int entry = buffers_.Find(op);
    op.registered = entry >= 0;
    if (const int fault = calls_->RingStart(op)) return completions_.push_back({tag, fault});

    io_uring_sqe* sqe = io_uring_get_sqe(ring_->get());
    const auto bytes = static_cast<unsigned>(op.bytes);
    const bool reads = op.kind == Operation::Kind::kRead;
    if (op.kind == Operation::Kind::kSync) {
      io_uring_prep_fsync(sqe, op.fd, IORING_FSYNC_DATASYNC);
    } else if (reads && op.registered) {
      io_uring_prep_read_fixed(sqe, op.fd, op.data, bytes, op.offset, entry);
    } else if (reads) {
      io_uring_prep_read(sqe, op.fd, op.data, bytes, op.offset);
    } else if (op.registered) {
      io_uring_prep_write_fixed(sqe, op.fd, op.data, bytes, op.offset, entry);
    } else {
      io_uring_prep_write(sqe, op.fd, op.data, bytes, op.offset);
    }
    io_uring_sqe_set_data64(sqe, tag);
  }

  void Submit() override {
    if (io_uring_sq_ready(ring_->get()) > 0) Enter(0);
  }

  std::vector<Completion> Wait() override {
    if (!std::exchange(listening_, true)) {
      io_uring_sqe* sqe = io_uring_get_sqe(ring_->get());
      io_uring_prep_poll_add(sqe, bell_.get(), POLLIN);
      io_uring_sqe_set_data64(sqe, kBellTag);
    }
    Enter(completions_.empty() ? 1 : 0);
    Reap();
    return std::exchange(completions_, {});
  }

  void Wake() override { eventfd_write(bell_.get(), 1); }

  void Register(const Buffer& memory) override { buffers_.Add(memory); }
  void Unregister(const Buffer& memory) override { buffers_.Remove(memory); }

 private:
  // What a short submission leaves behind goes with the next call.
  void Enter(unsigned wait_for) {
    const int result = ring_->Enter(wait_for);
    if (result >= 0 || result == -EINTR) return;
    for (const uint64_t tag : ring_->Withdraw()) {
      if (tag == kBellTag) {
        listening_ = false;
      } else {
        completions_.push_back({static_cast<int>(tag), result == -EBUSY ? -EAGAIN : result});
      }
    }
    // Operations that the kernel has taken still complete, and are found by looking again.
    if (completions_.empty()) absl::SleepFor(absl::Milliseconds(1));
  }

  void Reap() {
    io_uring_cqe_iter cursor = io_uring_cqe_iter_init(ring_->get());
    unsigned seen = 0;
    for (io_uring_cqe* cqe = nullptr; io_uring_cqe_iter_next(&cursor, &cqe); ++seen) {
      const uint64_t tag = io_uring_cqe_get_data64(cqe);
      if (tag == kBellTag) {
        eventfd_t rings = 0;
        eventfd_read(bell_.get(), &rings);
        listening_ = false;
      } else {
        completions_.push_back(
            {static_cast<int>(tag), calls_->RingFinish(operations_[tag], cqe->res)});
      }
    }
    io_uring_cq_advance(ring_->get(), seen);
  }

  const std::shared_ptr<SystemCalls> calls_;
  const std::unique_ptr<Ring> ring_;
  const FileDescriptor bell_;
  RingBuffers buffers_;
  std::vector<Operation> operations_;  // By tag.
  std::vector<Completion> completions_;
  bool listening_ = false;  // Whether the ring polls the bell.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> MakeUringQueue(int depth,
                                                      std::shared_ptr<SystemCalls> calls) {
  // Every tag and the bell have an entry, so the ring is never full.
  SHARDLINE_ASSIGN_OR_RETURN(std::unique_ptr<Ring> ring, Ring::Create(depth + 1, calls));
  const int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (bell < 0) return DiskError("create an eventfd for io_uring", errno);
  return std::make_unique<UringQueue>(depth, std::move(calls), std::move(ring),
                                      FileDescriptor(bell));
}

}  // namespace shardline
