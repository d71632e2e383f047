#include "aio/device_pipeline.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "aio/pinned_memory.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {

using enum Operation::Kind;

DevicePipeline::Job::~Job() {
  const std::shared_ptr<Future> future = request.future;
  request = {};
  future->Finish(status);
}

// As far into a page as the file's bytes are, so that the Io need not copy it again.
Buffer DevicePipeline::Chunk::Staging() const {
  return {slot->data() + (job->request.offset + start) % kPageBytes, bytes, slot};
}

DevicePipeline::DevicePipeline(Io& io, Device& device, Stream& stream, CuFile* cufile,
                               Notices& notices)
    : io_(io),
      device_(device),
      stream_(stream),
      cufile_(cufile),
      notices_(notices),
      slot_bytes_(4 * std::min(io.settings().block_bytes, kMiB)),
      cufile_threads_(cufile == nullptr ? 1 : kSlots) {}

DevicePipeline::~DevicePipeline() {
  Drain();
  io_.Unregister(pool_);
}

void DevicePipeline::Add(Request request, const EventPtr& ready) {
  // Chunks of one kind reach the stream and the Io in order, and both keep it.
  if (kind_ != request.kind) Drain();
  kind_ = request.kind;
  const auto job = std::make_shared<Job>(std::move(request));
  const Request& own = job->request;
  own.future->Progress();
  if (own.kind == kSync) {
    job->status = io_.Sync(own.file)->Synchronize();
    return;
  }
  if (own.kind == kWrite && own.memory.size() > slot_bytes_) {
    own.file->Lengthen(own.offset, own.memory.size());
  }
  stream_.Wait(ready);
  // cuFile gets only the whole pages, since it would rewrite the neighbours of a request's ends.
  const int64_t size = own.memory.size();
  const int64_t start = (kPageBytes - own.offset % kPageBytes) % kPageBytes;
  const int64_t end = size - (own.offset + size) % kPageBytes;
  if (cufile_ == nullptr || !own.file->is_direct() || start >= end ||
      !TryCuFile(*job, start, end)) {
    return Bounce(job, 0, size);
  }
  Bounce(job, 0, start);
  Bounce(job, end, size);
}

void DevicePipeline::Bounce(const std::shared_ptr<Job>& job, int64_t start, int64_t end) {
  const Request& request = job->request;
  while (start < end && job->status.ok() && !request.future->finished()) {
    const int64_t bytes =
        std::min(end - start, slot_bytes_ - (request.offset + start) % kPageBytes);
    job->status.Update(Stage(job, start, bytes));
    start += bytes;
  }
}

bool DevicePipeline::TryCuFile(Job& job, int64_t start, int64_t end) {
  const Request& request = job.request;
  const auto give_up = [&](const absl::Status& cause) {
    notices_.Add(absl::StrCat(request.file->identity().first),
                 absl::StrCat(cause.message(), "; such I/O goes through host memory"));
    return false;
  };
  const absl::StatusOr<CuFile::Handle> handle = cufile_->Take(*request.file);
  if (!handle.ok()) return give_up(handle.status());
  Drain();
  const EventPtr ready = stream_.Record();  // cuFile knows of no stream, so its threads wait.
  absl::Status status;
  absl::Mutex mutex;
  const auto has_ended = [&] {
    const absl::MutexLock lock(&mutex);
    return !status.ok() || request.future->finished();
  };
  cufile_threads_.ParallelFor(CeilDiv(end - start, slot_bytes_), [&](int64_t piece) {
    if (has_ended()) return;
    const int64_t at = start + piece * slot_bytes_;
    const Buffer memory = request.memory.Slice(at, std::min(slot_bytes_, end - at));
    absl::Status moved = ready->Synchronize();
    if (moved.ok()) {
      moved = cufile_->Move(request.kind, *handle, *request.file, request.offset + at, memory);
    }
    request.future->Progress();
    const absl::MutexLock lock(&mutex);
    status.Update(moved);
  });
  if (absl::IsUnimplemented(status)) return give_up(status);
  job.status.Update(status);
  return true;
}

absl::StatusOr<std::shared_ptr<Buffer>> DevicePipeline::TakeSlot() {
  if (!pool_) {
    SHARDLINE_ASSIGN_OR_RETURN(pool_,
                               AllocatePinned(&device_, kSlots * slot_bytes_, "the bounce pool"));
    io_.Register(pool_);
    for (int index = 0; index < kSlots; ++index) {
      slots_.push_back(std::make_shared<Buffer>(pool_.Slice(index * slot_bytes_, slot_bytes_)));
    }
  }
  while (true) {
    const auto free = std::ranges::find(slots_, 1, &std::shared_ptr<Buffer>::use_count);
    if (free != slots_.end()) return *free;
    if (idle()) return absl::UnavailableError("the disk still holds all of the bounce pool");
    Step();
  }
}

absl::Status DevicePipeline::Stage(const std::shared_ptr<Job>& job, int64_t start, int64_t bytes) {
  SHARDLINE_ASSIGN_OR_RETURN(std::shared_ptr<Buffer> slot, TakeSlot());
  Chunk chunk = {job, start, bytes, std::move(slot)};
  chunk.stage = kind_ == kWrite ? Copy(chunk) : Transfer(chunk);
  first_.push_back(std::move(chunk));
  return absl::OkStatus();
}

EventPtr DevicePipeline::Copy(const Chunk& chunk) {
  char* from = chunk.job->request.memory.data() + chunk.start;
  char* to = chunk.Staging().data();
  if (kind_ == kRead) std::swap(from, to);
  device_.kernels().Copy(stream_, from, to, chunk.bytes);
  return stream_.Record();
}

EventPtr DevicePipeline::Transfer(const Chunk& chunk) {
  const Request& request = chunk.job->request;
  const int64_t offset = request.offset + chunk.start;
  return kind_ == kRead ? io_.Read(request.file, offset, chunk.Staging())
                        : io_.Write(request.file, offset, chunk.Staging());
}

void DevicePipeline::Step() {
  const bool advances = !first_.empty() && (second_.empty() || !second_.front().stage->Reached());
  std::deque<Chunk>& chunks = advances ? first_ : second_;
  Chunk chunk = std::move(chunks.front());
  chunks.pop_front();
  Job& job = *chunk.job;
  job.status.Update(chunk.stage->Synchronize());
  job.request.future->Progress();
  if (!advances || !job.status.ok() || job.request.future->finished()) return;
  chunk.stage = kind_ == kWrite ? Transfer(chunk) : Copy(chunk);
  second_.push_back(std::move(chunk));
}

void DevicePipeline::Drain() {
  while (!idle()) Step();
}

}  // namespace shardline
