#ifndef SHARDLINE_AIO_WORKER_H_
#define SHARDLINE_AIO_WORKER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "aio/backlog.h"
#include "aio/bounce_pool.h"
#include "aio/queue.h"
#include "aio/settings.h"

namespace shardline {

// Keeps one queue full of the backlog's pieces, and checks every completion.
class Worker {
 public:
  // `queue` must have room for `settings.depth` operations. Nothing runs before Run.
  Worker(const IoSettings& settings, std::shared_ptr<Backlog> backlog,
         std::unique_ptr<Queue> queue);

  // The body of its thread. Returns when the backlog is closed and has nothing left.
  void Run();

  // Other threads may use it to wake the worker, and to register memory.
  Queue& queue() { return *queue_; }

 private:
  // A piece in flight.
  struct InFlight {
    Backlog::Piece piece;
    Request::Range range;
    char* data = nullptr;  // The request's memory, or a slot of the pool.
    int64_t moved = 0;
    bool direct = false;  // Of the operation in flight.
    int refusal = 0;      // The errno with which a direct operation was refused.
  };

  void Fill();
  absl::Status Start(const Backlog::Piece& piece, const Request::Range& range);
  void Push(int tag);
  void Complete(int tag, int64_t result);
  void End(int tag, const absl::Status& status);
  bool idle() const { return free_tags_.size() == flights_.size(); }

  const IoSettings settings_;
  const std::shared_ptr<Backlog> backlog_;
  const std::unique_ptr<Queue> queue_;
  BouncePool pool_;
  std::vector<InFlight> flights_;  // By tag.
  std::vector<int> free_tags_;
};

}  // namespace shardline

#endif  // SHARDLINE_AIO_WORKER_H_
