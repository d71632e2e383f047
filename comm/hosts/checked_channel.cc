#include "comm/hosts/checked_channel.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "comm/health/failure.h"
#include "comm/health/fixed_text.h"
#include "comm/shm/shm_transport.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

class CheckedChannel final : public Channel {
 public:
  CheckedChannel(std::shared_ptr<Connection> connection, Team& team, Lane lane,
                 std::unique_ptr<LaneTransport> transport)
      : connection_(std::move(connection)),
        team_(team),
        lane_(lane),
        transport_(std::move(transport)) {}

  int rank() const override { return team_.topology().rank(); }
  int size() const override { return team_.topology().size(); }
  int job_rank(int rank) const override { return team_.topology().job_rank(rank); }
  void Abort() override { connection_->Abort(); }

  absl::Status Run(const Collective& call) override {
    SHARDLINE_RETURN_IF_ERROR(failure_);
    SHARDLINE_ASSIGN_OR_RETURN(const Route route, RouteOf(call, rank(), size()));
    const std::string description = Describe(call, job_rank(call.root));
    const int64_t number = ++team_.progress(lane_).begun;
    const int64_t entry = connection_->journal().Begin(lane_, description);
    const Wait wait = {lane_, description,
                       call.timeout_s > 0 ? call.timeout_s : connection_->timeout_s(),
                       call.wait_for_all};
    const CallDigest digest = DigestOf(call, route, rank(), number, connection_->slot_bytes());
    absl::StatusOr<bool> agreed = Transfer(call, route, digest, wait);
    for (const auto& [send, receive, bytes] : call.further) {
      if (!agreed.value_or(false)) break;
      const Route next =
          Route::Multicast(EvenPieces(send, bytes, 1).front(), EvenPieces(receive, bytes, size()));
      agreed = transport_->Transfer(next, nullptr, wait);
    }
    if (!agreed.ok()) {
      failure_ = connection_->Fail(agreed.status());
    } else if (!*agreed) {
      failure_ = ListCalls(number, wait);
    }
    connection_->journal().End(lane_, entry, !failure_.ok());
    team_.progress(lane_).ended = number;
    return failure_;
  }

 private:
  absl::StatusOr<bool> Transfer(const Collective& call, const Route& route,
                                const CallDigest& digest, const Wait& wait) {
    if (call.on_gpu) return transport_->Transfer(Route::Nothing(size()), &digest, wait);
    if (call.kind != Collective::Kind::kAllReduce || call.bytes <= transport_->small_bytes()) {
      return transport_->Transfer(route, &digest, wait);
    }
    // Step by step, so that the second pass over the data finds it in the cache.
    const Piece whole = route.receives.front();
    const int64_t share =
        std::min(transport_->share_bytes(), RoundUp(CeilDiv(call.bytes, size()), 64));
    Route reduction = route;
    for (int64_t offset = 0; offset < call.bytes; offset += share * size()) {
      for (int peer = 0; peer < size(); ++peer) {
        reduction.sends[peer] = Window(whole, offset + peer * share, share);
      }
      std::ranges::fill(reduction.receives, reduction.sends[rank()]);
      SHARDLINE_ASSIGN_OR_RETURN(
          const bool agreed,
          transport_->Transfer(reduction, offset == 0 ? &digest : nullptr, wait));
      if (!agreed) return false;
      SHARDLINE_RETURN_IF_ERROR(
          transport_
              ->Transfer(Route::Multicast(reduction.sends[rank()], reduction.sends), nullptr, wait)
              .status());
    }
    return true;
  }

  absl::Status ListCalls(int64_t number, const Wait& wait) {
    using Text = std::array<char, 512>;
    std::vector<Text> texts(size());
    CutToFit(wait.what, sizeof(Text) - 1).copy(texts[rank()].data(), sizeof(Text));
    const Route route =
        Route::Multicast(texts[rank()], EvenPieces(texts.data(), sizeof(Text), size()));
    if (const auto moved = transport_->Transfer(route, nullptr, wait); !moved.ok()) {
      return connection_->Fail(moved.status());
    }
    Failure mismatch = MakeFailure(Failure::MISMATCH);
    mismatch.set_call_number(number);
    for (int rank = 0; rank < size(); ++rank) {
      *mismatch.add_ranks() = StateOf(job_rank(rank), texts[rank].data());
    }
    return ToStatus(mismatch);
  }

  const std::shared_ptr<Connection> connection_;
  Team& team_;
  const Lane lane_;
  const std::unique_ptr<LaneTransport> transport_;
  absl::Status failure_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Channel>> OpenChannel(std::shared_ptr<Connection> connection,
                                                     Lane lane) {
  Team& team = connection->team();
  return OpenChannel(std::move(connection), team, lane);
}

absl::StatusOr<std::unique_ptr<Channel>> OpenChannel(std::shared_ptr<Connection> connection,
                                                     Team& team, Lane lane) {
  SHARDLINE_ASSIGN_OR_RETURN(std::unique_ptr<LaneTransport> transport,
                             MakeShmTransport(team, connection->slot_bytes()));
  if (team.topology().hosts() > 1) {
    transport = MakeHostsTransport(*connection, team, std::move(transport));
  }
  team.progress(lane).is_open = true;
  return std::make_unique<CheckedChannel>(std::move(connection), team, lane, std::move(transport));
}

}  // namespace shardline
