#include "comm/nccl/nccl_state.h"

#include <utility>

#include "core/base/status_macros.h"

namespace shardline {

NcclState::NcclState(const NcclApi& api, const std::shared_ptr<CudaContext>& context,
                     HostChannels& channels, const NcclOptions& options)
    : session(std::make_shared<NcclSession>(api, context, absl::Seconds(options.exit_after_s()))),
      control(std::move(channels.control)) {
  const auto poll = [this, context] {
    absl::Status status = context->status();
    status.Update(session->PollErrors());
    return status;
  };
  const auto fail = [this, context](const absl::Status& cause) {
    context->Fail(cause);  // First, so that no update follows an aborted collective.
    session->Abort();
    control->Abort();
  };

  watchdog = std::make_unique<Watchdog>(
      std::move(channels.gather), absl::Seconds(options.timeout_s()),
      Watchdog::Hooks{poll, channels.status, fail, channels.share, channels.note_stall});
}

NcclState::~NcclState() {
  constexpr absl::Duration kFlushTime = absl::Seconds(2);
  watchdog.reset();
  session->Close(kFlushTime);
}

absl::Status NcclState::Watch(const std::string& description,
                              absl::FunctionRef<absl::Status(uint64_t)> call) const {
  SHARDLINE_RETURN_IF_ERROR(watchdog->status());
  const Watchdog::Ticket ticket = watchdog->Begin(description);
  if (const absl::Status status = call(ticket.history); !status.ok()) {
    return watchdog->Report(status);
  }
  watchdog->End(ticket);
  return absl::OkStatus();
}

void NcclState::Launch(NcclSession::Index index, Stream& stream, const std::string& description,
                       absl::FunctionRef<ncclResult_t(ncclComm_t)> launch) {
  if (!watchdog->status().ok()) return;
  const Watchdog::Ticket ticket = watchdog->Begin(description);
  const absl::MutexLock lock(&mutex_);
  if (!may_overlap && index != last_index_ && last_done_ != nullptr) stream.Wait(last_done_);
  if (const absl::Status status = session->Run(index, description, launch); !status.ok()) {
    return watchdog->Report(status).IgnoreError();
  }
  last_index_ = index;
  last_done_ = stream.Record();
  watchdog->End(ticket, last_done_);
}

}  // namespace shardline
