#include "aio/worker.h"

#include <cerrno>
#include <cstring>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "aio/disk_error.h"
#include "core/base/status_macros.h"

namespace shardline {

using enum Operation::Kind;

Worker::Worker(const IoSettings& settings, std::shared_ptr<Backlog> backlog,
               std::unique_ptr<Queue> queue)
    : settings_(settings),
      backlog_(std::move(backlog)),
      queue_(std::move(queue)),
      pool_(settings, *queue_),
      flights_(settings.depth),
      free_tags_(settings.depth) {
  std::iota(free_tags_.begin(), free_tags_.end(), 0);
}

void Worker::Run() {
  while (!idle() || backlog_->AwaitWork()) {
    if (settings_.overlap || idle()) Fill();
    if (idle()) continue;
    for (const auto [tag, result] : queue_->Wait()) {
      const bool bounced = flights_[tag].range.bounced;
      Complete(tag, result);
      if (bounced && settings_.overlap) Fill();  // The disk works during the next copy.
    }
  }
}

void Worker::Fill() {
  while (!free_tags_.empty()) {
    const std::optional<Backlog::Piece> piece = backlog_->Take(pool_.CanTake());
    if (!piece.has_value()) return;
    const absl::Status status = piece->range ? Start(*piece, *piece->range) : absl::OkStatus();
    if (!piece->range || !status.ok()) backlog_->Finish(*piece, status);
  }
}

absl::Status Worker::Start(const Backlog::Piece& piece, const Request::Range& range) {
  const Request& request = piece.request();
  request.future->Progress();
  if (request.kind == kWrite && range.start == 0 && request.memory.size() > settings_.block_bytes) {
    request.file->Lengthen(request.offset, request.memory.size());
  }
  char* data = request.memory.data() + range.start;
  if (range.bounced) {
    SHARDLINE_ASSIGN_OR_RETURN(char* slot, pool_.Take());
    if (request.kind == kWrite) std::memcpy(slot, data, range.bytes);
    data = slot;
  }
  const int tag = free_tags_.back();
  free_tags_.pop_back();
  flights_[tag] = {piece, range, data};
  Push(tag);
  return absl::OkStatus();
}

void Worker::Push(int tag) {
  InFlight& flight = flights_[tag];
  const Request& request = flight.piece.request();
  flight.direct = flight.range.direct && flight.refusal == 0 && flight.moved % kPageBytes == 0;
  queue_->Push(tag, {request.kind, request.file->fd(flight.direct),
                     request.offset + flight.range.start + flight.moved, flight.data + flight.moved,
                     flight.range.bytes - flight.moved});
  if (settings_.single_submit || flight.range.bounced) queue_->Submit();
}

void Worker::Complete(int tag, int64_t result) {
  InFlight& flight = flights_[tag];
  const Request& request = flight.piece.request();
  File& file = *request.file;
  if (request.future->finished()) return End(tag, absl::OkStatus());  // It was given up.
  if (result == -EINTR || result == -EAGAIN) {
    if (request.future->Reached()) return End(tag, absl::OkStatus());  // Its deadline has passed.
    absl::SleepFor(absl::Microseconds(100));
    return Push(tag);
  }
  // EFAULT is for memory whose pages the kernel cannot pin, such as a driver's own mapping.
  if ((result == -EINVAL || result == -EFAULT) && flight.direct) {
    flight.refusal = static_cast<int>(-result);
    return Push(tag);
  }
  if (result < 0 || (result == 0 && request.kind != kSync)) {
    const int64_t at = request.offset + flight.range.start + flight.moved;
    std::string action = request.future->action();
    if (result == 0 && request.kind == kRead) return End(tag, EndOfFileError(action, at));
    if (at != request.offset) absl::StrAppend(&action, ", from offset ", at, " on");
    return End(tag, DiskError(action, result == 0 ? EIO : static_cast<int>(-result)));
  }

  request.future->Progress();
  flight.moved += result;
  if (flight.moved < flight.range.bytes) return Push(tag);
  // Only now is it clear that O_DIRECT was at fault. A file size limit within a page gives EINVAL
  // too.
  if (flight.refusal != 0) file.DisableDirect(flight.refusal);
  if (flight.range.bounced && request.kind == kRead) {
    std::memcpy(request.memory.data() + flight.range.start, flight.data, flight.range.bytes);
  }
  End(tag, request.kind == kSync ? file.SyncName() : absl::OkStatus());
}

void Worker::End(int tag, const absl::Status& status) {
  const InFlight& flight = flights_[tag];
  if (flight.range.bounced) pool_.Return(flight.data);
  free_tags_.push_back(tag);
  backlog_->Finish(flight.piece, status);
}

}  // namespace shardline
