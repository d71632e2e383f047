#include "aio/io.h"

#include <thread>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "aio/backlog.h"
#include "aio/bounce_pool.h"
#include "aio/file_opener.h"
#include "aio/future.h"
#include "aio/queue.h"
#include "aio/settings.h"
#include "aio/signals.h"
#include "aio/worker.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

// How long the destructor waits for operations whose events have failed already.
constexpr absl::Duration kDrainTime = absl::Seconds(1);

// Its thread shares the worker and the notification, and so can be left behind.
struct RunningWorker {
  std::shared_ptr<Worker> worker;
  std::shared_ptr<absl::Notification> ended = std::make_shared<absl::Notification>();
  std::thread thread;
};

absl::StatusOr<std::unique_ptr<Queue>> MakeQueue(const IoSettings& settings,
                                                 const FileOpener& opener) {
  if (settings.backend != IoOptions::THREADS) {
    auto queue = MakeUringQueue(settings.depth, opener.calls);
    if (queue.ok() || settings.backend == IoOptions::URING) return queue;
    opener.notices->Add(
        "io_uring", absl::StrCat(queue.status().message(), "; a pool of threads takes its place"));
  }
  return MakeThreadQueue(opener.calls);
}

}  // namespace

struct Io::State {
  IoSettings settings;
  FileOpener opener;
  std::shared_ptr<Backlog> backlog;
  std::shared_ptr<ProgressClock> progress = std::make_shared<ProgressClock>();
  std::vector<RunningWorker> workers;
};

absl::StatusOr<std::unique_ptr<Io>> Io::Create(const IoOptions& options,
                                               std::shared_ptr<SystemCalls> calls) {
  SHARDLINE_ASSIGN_OR_RETURN(const IoSettings settings, IoSettings::From(options));
  auto io = absl::WrapUnique(new Io(std::make_unique<State>(
      State{settings,
            {std::move(calls), std::make_shared<Notices>()},
            std::make_shared<Backlog>(settings.block_bytes, BouncePool::SlotBytes(settings))})));
  State& state = *io->state_;
  for (int index = 0; index < settings.workers; ++index) {
    SHARDLINE_ASSIGN_OR_RETURN(std::unique_ptr<Queue> queue, MakeQueue(settings, state.opener));
    RunningWorker running = {std::make_shared<Worker>(settings, state.backlog, std::move(queue))};
    running.thread = StartThreadWithoutSignals([worker = running.worker, ended = running.ended] {
      worker->Run();
      ended->Notify();
    });
    state.workers.push_back(std::move(running));
  }
  return io;
}

Io::Io(std::unique_ptr<State> state) : state_(std::move(state)) {}

Io::~Io() {
  state_->backlog->Close();
  ProgressClock awaited;
  for (RunningWorker& running : state_->workers) {
    while (!running.ended->WaitForNotificationWithTimeout(absl::Milliseconds(10))) {
      if (state_->backlog->IsAwaited()) awaited.Touch();
      if (awaited.IdleTime() > kDrainTime) break;
    }
    running.ended->HasBeenNotified() ? running.thread.join() : running.thread.detach();
  }
}

absl::StatusOr<std::shared_ptr<File>> Io::Open(const std::string& path, File::Mode mode,
                                               mode_t permissions) {
  return state_->opener.Open(path, mode, permissions);
}

absl::StatusOr<std::shared_ptr<File>> Io::Reopen(int fd, File::Mode mode) {
  return state_->opener.Reopen(fd, mode);
}

absl::StatusOr<std::shared_ptr<File>> Io::CreateNameless(const std::string& directory,
                                                         const std::string& what) {
  return state_->opener.CreateNameless(directory, what);
}

EventPtr Io::Read(std::shared_ptr<File> file, int64_t offset, Buffer to) {
  return Add(Operation::Kind::kRead, std::move(file), offset, std::move(to));
}

EventPtr Io::Write(std::shared_ptr<File> file, int64_t offset, Buffer from) {
  return Add(Operation::Kind::kWrite, std::move(file), offset, std::move(from));
}

EventPtr Io::Sync(std::shared_ptr<File> file) {
  return Add(Operation::Kind::kSync, std::move(file), 0, {});
}

EventPtr Io::Add(Operation::Kind kind, std::shared_ptr<File> file, int64_t offset, Buffer memory) {
  const absl::Status range = file->CheckRange(offset, memory.size());
  if (!range.ok() || (memory.size() == 0 && kind != Operation::Kind::kSync)) {
    return Future::Finished(range);
  }
  auto future = std::make_shared<Future>(file->Describe(kind, offset, memory.size()),
                                         state_->settings.timeout, state_->progress);
  if (state_->backlog->Add({kind, std::move(file), offset, std::move(memory), future})) {
    for (const RunningWorker& running : state_->workers) running.worker->queue().Wake();
  }
  return future;
}

void Io::Register(const Buffer& memory) {
  for (const RunningWorker& running : state_->workers) running.worker->queue().Register(memory);
}

void Io::Unregister(const Buffer& memory) {
  for (const RunningWorker& running : state_->workers) running.worker->queue().Unregister(memory);
}

void Io::Cancel(const absl::Status& cause) { state_->backlog->Cancel(cause); }

const IoSettings& Io::settings() const { return state_->settings; }

std::vector<std::string> Io::TakeNotices() { return state_->opener.notices->Take(); }

}  // namespace shardline
