#include "aio/device_io.h"

#include <optional>
#include <utility>

#include "absl/memory/memory.h"
#include "aio/device_pipeline.h"
#include "aio/signals.h"
#include "core/base/status_macros.h"

namespace shardline {

absl::StatusOr<std::unique_ptr<DeviceIo>> DeviceIo::Create(Io& io, Device& device, CuFile* cufile) {
  SHARDLINE_ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, device.CreateStream());
  return absl::WrapUnique(new DeviceIo(io, device, cufile, std::move(stream)));
}

DeviceIo::DeviceIo(Io& io, Device& device, CuFile* cufile, std::unique_ptr<Stream> stream)
    : io_(io),
      device_(device),
      cufile_(cufile),
      stream_(std::move(stream)),
      thread_(StartThreadWithoutSignals([this] { Run(); })) {}

DeviceIo::~DeviceIo() {
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
  }
  thread_.join();
}

EventPtr DeviceIo::Read(std::shared_ptr<File> file, int64_t offset, Buffer to) {
  return Add(Operation::Kind::kRead, std::move(file), offset, std::move(to));
}

EventPtr DeviceIo::Write(std::shared_ptr<File> file, int64_t offset, Buffer from) {
  return Add(Operation::Kind::kWrite, std::move(file), offset, std::move(from));
}

EventPtr DeviceIo::Sync(std::shared_ptr<File> file) {
  return Add(Operation::Kind::kSync, std::move(file), 0, {});
}

EventPtr DeviceIo::Add(Operation::Kind kind, std::shared_ptr<File> file, int64_t offset,
                       Buffer memory) {
  if (const absl::Status range = file->CheckRange(offset, memory.size()); !range.ok()) {
    return Future::Finished(range);
  }
  auto future = std::make_shared<Future>(file->Describe(kind, offset, memory.size()),
                                         io_.settings().timeout, progress_);
  Submission submission = {{kind, std::move(file), offset, std::move(memory), future},
                           device_.compute_stream().Record()};
  const absl::MutexLock lock(&mutex_);
  submissions_.push_back(std::move(submission));
  return future;
}

void DeviceIo::Run() {
  DevicePipeline pipeline(io_, device_, *stream_, cufile_, notices_);
  while (true) {
    std::optional<Submission> submission;
    {
      const absl::MutexLock lock(&mutex_);
      if (pipeline.idle()) mutex_.Await(absl::Condition(this, &DeviceIo::ShouldWake));
      if (!submissions_.empty()) {
        submission = std::move(submissions_.front());
        submissions_.pop_front();
      }
    }
    if (submission.has_value()) {
      pipeline.Add(std::move(submission->request), submission->ready);
    } else if (pipeline.idle()) {
      return;
    } else {
      pipeline.Step();
    }
  }
}

}  // namespace shardline
