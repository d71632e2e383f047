#ifndef SHARDLINE_AIO_DEVICE_PIPELINE_H_
#define SHARDLINE_AIO_DEVICE_PIPELINE_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/cufile.h"
#include "aio/io.h"
#include "aio/notices.h"
#include "aio/request.h"
#include "core/base/thread_pool.h"
#include "core/device/device.h"
#include "core/device/stream.h"

namespace shardline {

// Streams requests on device memory through a few pinned slots. Each chunk has two stages, a copy
// and an Io request, and the stages of different chunks overlap. For one thread.
class DevicePipeline {
 public:
  // It is also the number of transfers that cuFile is given at once.
  static constexpr int kSlots = 8;

  // All must outlive it. `cufile` may be null.
  DevicePipeline(Io& io, Device& device, Stream& stream, CuFile* cufile, Notices& notices);
  // Waits for the chunks in flight.
  ~DevicePipeline();

  // Returns when the last chunk has begun. None touches the memory before `ready`.
  void Add(Request request, const EventPtr& ready);

  // Whether no chunk is in flight.
  bool idle() const { return first_.empty() && second_.empty(); }
  // Waits for one stage of one chunk. It must not be idle.
  void Step();

 private:
  // Its future finishes when the last reference is gone.
  struct Job {
    explicit Job(Request given) : request(std::move(given)) {}
    ~Job();

    Request request;
    absl::Status status;
  };

  struct Chunk {
    Buffer Staging() const;

    std::shared_ptr<Job> job;
    int64_t start;
    int64_t bytes;
    std::shared_ptr<Buffer> slot;  // The Io has a reference while the kernel may touch it.
    EventPtr stage;
  };

  // Starts the request's bytes from `start` to `end` on their way through the slots.
  void Bounce(const std::shared_ptr<Job>& job, int64_t start, int64_t end);
  absl::Status Stage(const std::shared_ptr<Job>& job, int64_t start, int64_t bytes);
  // Blocks until cuFile has moved those bytes, or the job has failed. Returns false, after a
  // notice, if they have to go through the slots instead.
  bool TryCuFile(Job& job, int64_t start, int64_t end);
  EventPtr Copy(const Chunk& chunk);
  EventPtr Transfer(const Chunk& chunk);
  absl::StatusOr<std::shared_ptr<Buffer>> TakeSlot();
  void Drain();

  Io& io_;
  Device& device_;
  Stream& stream_;
  CuFile* const cufile_;
  Notices& notices_;
  const int64_t slot_bytes_;
  ThreadPool cufile_threads_;  // Its calls block.
  Buffer pool_;
  std::vector<std::shared_ptr<Buffer>> slots_;     // One without another reference is free.
  Operation::Kind kind_ = Operation::Kind::kSync;  // Of all chunks in flight.
  std::deque<Chunk> first_;
  std::deque<Chunk> second_;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_DEVICE_PIPELINE_H_
