#include "comm/hosts/transfer_thread.h"

#include <optional>

#include "absl/synchronization/notification.h"
#include "comm/health/deadline.h"
#include "core/base/status_macros.h"
#include "core/cpu/cpu_stream.h"

namespace shardline {

TransferThread::TransferThread(Connection& connection)
    : connection_(connection), stream_(MakeQueuedStream()) {}

absl::Status TransferThread::Transfer(std::span<const Network::PeerPiece> sends,
                                      std::span<const Network::PeerPiece> receives,
                                      const Wait& wait) {
  if (sends.empty() && receives.empty()) return absl::OkStatus();
  std::optional<int> lost;
  absl::Notification done;
  stream_->Enqueue([&] {
    try {
      lost = connection_.network()->Transfer(wait.lane, sends, receives,
                                             wait.timeout_s + Network::kLastResortS);
    } catch (const std::bad_alloc&) {
      connection_.Fail(absl::ResourceExhaustedError("the host has no memory for a message"))
          .IgnoreError();
      lost = connection_.topology().rank();
    }
    done.Notify();
    return absl::OkStatus();
  });
  absl::Status status;
  for (Deadline deadline(connection_.journal(), wait.timeout_s);
       !done.WaitForNotificationWithTimeout(WaitHook::kNap);) {
    if (!status.ok()) continue;  // Fail has disconnected the network, which ends the transfer.
    status = Inspect(wait, deadline.HasPassed());
    if (!status.ok()) status = connection_.Fail(status);
  }
  if (!status.ok() || !lost.has_value()) return status;
  return connection_.Fail(connection_.control_block().ExitOf(*lost, wait));
}

// Every route ends with a barrier of the host, so no member can have left in good order.
absl::Status TransferThread::Inspect(const Wait& wait, bool late) const {
  SHARDLINE_RETURN_IF_ERROR(connection_.status());
  const ControlBlock& control_block = connection_.control_block();
  for (const int rank : connection_.topology().members()) {
    if (control_block.IsGone(connection_.topology().member_of(rank))) {
      return control_block.ExitOf(rank, wait);
    }
  }
  return late ? ToStatus(control_block.FailureOfWait(Failure::TIMEOUT, wait)) : absl::OkStatus();
}

}  // namespace shardline
