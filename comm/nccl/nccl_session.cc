#include "comm/nccl/nccl_session.h"

#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/poll.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

// An abort frees memory, which waits for all work on the GPU, the caller's own included.
constexpr absl::Duration kAbortTime = absl::Seconds(20);

absl::Status Ended() { return absl::CancelledError("the NCCL communicators have been aborted"); }

}  // namespace

absl::Status NcclSession::Check(ncclResult_t result, std::string_view what) const {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string_view detail = api_.ncclGetLastError(nullptr);
  return absl::InternalError(
      absl::StrCat("NCCL failed in ", what, ": ", api_.ncclGetErrorString(result),
                   detail.empty() ? "" : "; its last warning was: ", detail));
}

absl::Status NcclSession::Call(std::string_view what,
                               absl::FunctionRef<ncclResult_t()> call) const {
  return context_->Within([&] { return Check(call(), what); });
}

absl::Status NcclSession::Start(Index index, std::string_view what,
                                absl::FunctionRef<ncclResult_t(ncclComm_t&)> call) {
  SHARDLINE_RETURN_IF_ERROR(context_->status());
  return context_->Within([&] {
    const absl::MutexLock lock(&mutex_);
    return ended_ ? Ended() : Check(call(comms_[index]), what);
  });
}

ncclResult_t NcclSession::State(Index index) const {
  ncclResult_t state = ncclSuccess;
  if (comms_[index] == nullptr) return state;
  const ncclResult_t asked = api_.ncclCommGetAsyncError(comms_[index], &state);
  return asked == ncclSuccess ? state : asked;
}

bool NcclSession::HasEnded(Index index, std::string_view what, absl::Status& status) {
  const absl::MutexLock lock(&mutex_);
  const ncclResult_t state = State(index);
  status = context_->status();
  status.Update(ended_ ? Ended() : Check(state, what));
  return state != ncclInProgress || !status.ok();
}

absl::Status NcclSession::Finish(Index index, std::string_view what) {
  absl::Status status;
  context_->Await([&] { return HasEnded(index, what, status); });
  absl::Status first = context_->status();
  first.Update(status);
  return first;
}

absl::StatusOr<NcclSession::Index> NcclSession::Connect(const ncclUniqueId& id, int rank,
                                                        int size) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  Index index = 0;
  {
    const absl::MutexLock lock(&mutex_);
    index = comms_.size();
    comms_.push_back(nullptr);
  }
  SHARDLINE_RETURN_IF_ERROR(Start(index, "its start", [&](ncclComm_t& comm) {
    return api_.ncclCommInitRankConfig(&comm, size, id, rank, &config);
  }));
  SHARDLINE_RETURN_IF_ERROR(Finish(index, "its start"));
  return index;
}

size_t NcclSession::count() {
  const absl::MutexLock lock(&mutex_);
  return comms_.size();
}

absl::Status NcclSession::Run(Index index, std::string_view what,
                              absl::FunctionRef<ncclResult_t(ncclComm_t)> call) {
  SHARDLINE_RETURN_IF_ERROR(Start(index, what, [&](ncclComm_t& comm) { return call(comm); }));
  return Finish(index, what);
}

absl::StatusOr<Buffer> NcclSession::Allocate(int64_t bytes, std::string_view purpose) {
  void* data = nullptr;
  const absl::Status allocated = Call(absl::StrCat("allocating ", bytes, " bytes for ", purpose),
                                      [&] { return api_.ncclMemAlloc(&data, bytes); });
  if (!allocated.ok()) return absl::ResourceExhaustedError(allocated.message());
  const auto free = [context = context_, free = api_.ncclMemFree](void* memory) {
    context->Release([free, memory](const CudaApi& /*api*/) {
      return free(memory) == ncclSuccess ? absl::OkStatus()
                                         : absl::InternalError("NCCL failed to free memory");
    });
  };
  const absl::MutexLock lock(&mutex_);
  return memory_.emplace_back(data, bytes, std::shared_ptr<void>(data, free));
}

absl::Status NcclSession::PollErrors() {
  if (!mutex_.TryLock()) return absl::OkStatus();  // The holder checks.
  absl::Status status;
  for (Index index = 0; index < comms_.size(); ++index)
    status.Update(Check(State(index), "the background"));
  mutex_.Unlock();
  return status;
}

void NcclSession::Abort() {
  absl::call_once(abort_once_, [&] {
    if (!context_->status().ok() && exit_after_ > absl::ZeroDuration()) ExitIfStuck();
    aborter_ = std::thread([self = weak_from_this().lock()] {
      self->AbortAll();
      self->aborted_.Notify();
    });
  });
}

// One thread waits for the whole GPU to come to rest, which the abort cannot tell, since it may
// also wait for other ranks. Another keeps the deadline. Both outlive this object, because the end
// of a process can wait for the GPU too. Naps are counted, so that a job that was suspended is not
// ended on waking.
void NcclSession::ExitIfStuck() {
  std::string text = absl::StrCat("[shardline] The process exits, because its GPU is still stuck ",
                                  absl::FormatDuration(exit_after_),
                                  " after this failure: ", context_->status().message(), "\n");
  const auto at_rest = std::make_shared<absl::Notification>();
  std::thread([at_rest, context = context_] {
    context->Call("wait", [](const CudaApi& api) { return api.cuCtxSynchronize(); }).IgnoreError();
    at_rest->Notify();
  }).detach();
  std::thread([at_rest, limit = exit_after_, text = std::move(text)] {
    constexpr absl::Duration kNap = absl::Milliseconds(250);
    for (absl::Duration waited; waited < limit; waited += kNap) {
      if (at_rest->WaitForNotificationWithTimeout(kNap)) return;
    }
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
    std::_Exit(1);
  }).detach();
}

// 1. ncclCommAbort tells the communicator's kernels to end, and then joins any launch that is under
//    way. That launch may be held up by a kernel of another communicator, so it comes last.
// 2. The memory is freed at the end of the group, or the first abort would wait for the kernels of
//    the others. Only that step calls the driver.
void NcclSession::AbortAll() {
  std::deque<ncclComm_t> comms;
  {
    const absl::MutexLock lock(&mutex_);
    for (Index index = 0; index < comms_.size(); ++index) {
      const bool is_launching = State(index) == ncclInProgress;
      comms.insert(is_launching ? comms.end() : comms.begin(),
                   std::exchange(comms_[index], nullptr));
    }
    ended_ = true;
  }
  const absl::Status grouped = Check(api_.ncclGroupStart(), "an abort");
  absl::Status status = grouped;
  for (ncclComm_t comm : comms) {
    if (comm != nullptr) status.Update(Check(api_.ncclCommAbort(comm), "an abort"));
  }
  if (grouped.ok()) status.Update(Call("an abort", api_.ncclGroupEnd));
  context_->Fail(status);
}

// ncclCommDestroy could wait without end for another rank, so an abort frees them in any case.
void NcclSession::Close(absl::Duration grace) {
  for (Index index = 0; index < count(); ++index) {
    absl::Status status = Start(index, "its end", [&](ncclComm_t& comm) {
      return comm == nullptr ? ncclSuccess : api_.ncclCommFinalize(comm);
    });
    const auto flushed = [&] { return HasEnded(index, "its end", status); };
    if (!status.ok() || !Poll(flushed, grace) || !status.ok()) break;
  }
  Abort();
  const absl::Duration patience = context_->lost() ? absl::ZeroDuration() : kAbortTime;
  if (aborted_.WaitForNotificationWithTimeout(patience)) {
    aborter_.join();
  } else {
    aborter_.detach();
  }
}

}  // namespace shardline
