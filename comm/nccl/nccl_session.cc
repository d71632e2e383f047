#include "comm/nccl/nccl_session.h"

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

absl::Status NcclSession::Start(Lane lane, std::string_view what,
                                absl::FunctionRef<ncclResult_t(ncclComm_t&)> call) {
  SHARDLINE_RETURN_IF_ERROR(context_->status());
  const absl::MutexLock lock(&mutex_);
  if (ended_) return Ended();
  ncclComm_t& comm = comms_[lane];
  return Call(what, [&] { return call(comm); });
}

ncclResult_t NcclSession::State(Lane lane) const {
  ncclResult_t state = ncclSuccess;
  if (comms_[lane] == nullptr) return state;
  const ncclResult_t asked = api_.ncclCommGetAsyncError(comms_[lane], &state);
  return asked == ncclSuccess ? state : asked;
}

absl::Status NcclSession::Finish(Lane lane, std::string_view what, absl::Duration timeout) {
  absl::Status status;
  const auto done = [&] {
    const absl::MutexLock lock(&mutex_);
    const ncclResult_t state = State(lane);
    status = context_->status();
    status.Update(ended_ ? Ended() : Check(state, what));
    return state != ncclInProgress || !status.ok();
  };
  return Poll(done, timeout) ? status : absl::DeadlineExceededError(what);
}

absl::Status NcclSession::Connect(Lane lane, const ncclUniqueId& id, int rank, int size) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  SHARDLINE_RETURN_IF_ERROR(Start(lane, "its start", [&](ncclComm_t& comm) {
    return api_.ncclCommInitRankConfig(&comm, size, id, rank, &config);
  }));
  return Finish(lane, "its start", absl::InfiniteDuration());
}

absl::Status NcclSession::Run(Lane lane, std::string_view what,
                              absl::FunctionRef<ncclResult_t(ncclComm_t)> call) {
  SHARDLINE_RETURN_IF_ERROR(Start(lane, what, [&](ncclComm_t& comm) { return call(comm); }));
  return Finish(lane, what, absl::InfiniteDuration());
}

absl::StatusOr<Buffer> NcclSession::Allocate(int64_t bytes, std::string_view purpose) {
  void* data = nullptr;
  const absl::Status allocated = Call(absl::StrCat("allocating ", bytes, " bytes for ", purpose),
                                      [&] { return api_.ncclMemAlloc(&data, bytes); });
  if (!allocated.ok()) return absl::ResourceExhaustedError(allocated.message());
  const auto free = [context = context_, free = api_.ncclMemFree](void* memory) {
    const auto body = [&] {
      return free(memory) == ncclSuccess ? absl::OkStatus()
                                         : absl::InternalError("NCCL failed to free memory");
    };
    context->Fail(context->Within(body));
  };
  const absl::MutexLock lock(&mutex_);
  return memory_.emplace_back(data, bytes, std::shared_ptr<void>(data, free));
}

absl::Status NcclSession::PollErrors() {
  if (!mutex_.TryLock()) return absl::OkStatus();  // The holder checks.
  absl::Status status;
  for (const Lane lane : kLanes) status.Update(Check(State(lane), "the background"));
  mutex_.Unlock();
  return status;
}

void NcclSession::Abort() {
  absl::call_once(abort_once_, [&] {
    aborter_ = std::thread([self = weak_from_this().lock()] {
      self->AbortAll();
      self->aborted_.Notify();
    });
  });
}

// In one group, or the first abort could wait for a kernel of the other communicator.
void NcclSession::AbortAll() {
  decltype(comms_) comms = {};
  {
    const absl::MutexLock lock(&mutex_);
    std::swap(comms, comms_);
    ended_ = true;
  }
  context_->Fail(Call("an abort", [&] {
    ncclResult_t result = api_.ncclGroupStart();
    const bool grouped = result == ncclSuccess;
    for (ncclComm_t comm : comms) {
      const ncclResult_t next = comm == nullptr ? ncclSuccess : api_.ncclCommAbort(comm);
      if (result == ncclSuccess) result = next;
    }
    const ncclResult_t ended = grouped ? api_.ncclGroupEnd() : ncclSuccess;
    return result == ncclSuccess ? ended : result;
  }));
}

// ncclCommDestroy could wait without end for another rank, so an abort frees them in any case.
void NcclSession::Close(absl::Duration grace) {
  for (const Lane lane : kLanes) {
    const auto flush = [&](ncclComm_t& comm) {
      return comm == nullptr ? ncclSuccess : api_.ncclCommFinalize(comm);
    };
    if (!Start(lane, "its end", flush).ok() || !Finish(lane, "its end", grace).ok()) break;
  }
  Abort();
  if (aborted_.WaitForNotificationWithTimeout(kAbortTime)) {
    aborter_.join();
  } else {
    aborter_.detach();
  }
}

}  // namespace shardline
