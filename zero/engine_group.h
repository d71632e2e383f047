#ifndef SHARDLINE_ZERO_ENGINE_GROUP_H_
#define SHARDLINE_ZERO_ENGINE_GROUP_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "comm/collective/exchange.h"
#include "comm/health/lockstep.h"
#include "zero/state/context.h"

namespace shardline {

// The facet of an Engine for the caller's own collectives among the data ranks. They take their
// turn among the engine's, so ranks that are out of step get an error. `label` says in errors what
// a call is for, and must be the same on all ranks.
class EngineGroup {
 public:
  explicit EngineGroup(const Context& context) : context_(context) {}

  // Collective. Runs `collective` on device memory among `ranks`, on the gather stream. It follows
  // the work that the compute stream has, and precedes what that gets later.
  absl::Status Run(Collective collective, Communicator& ranks) {
    return RunOn(context_.gather, std::move(collective), ranks);
  }

  // Collective, and ordered as Run is. Replaces `buffer` by the root's.
  absl::Status Broadcast(const Buffer& buffer, int root, const std::string& label) {
    if (root < 0 || root >= context_.layout.world_size()) {
      return absl::InvalidArgumentError(absl::StrCat("there is no rank ", root));
    }
    if (context_.layout.world_size() == 1) return absl::OkStatus();
    return Run({.kind = Collective::Kind::kBroadcast,
                .label = label,
                .receive = buffer.data(),
                .bytes = buffer.size(),
                .root = root},
               *context_.group.gather);
  }

  // The same from the first of the ranks that have the same values of parameter `id`.
  absl::Status BroadcastFor(ParamId id, const Buffer& buffer, const std::string& label) {
    return RunFor(id, {.kind = Collective::Kind::kBroadcast,
                       .label = label,
                       .receive = buffer.data(),
                       .bytes = buffer.size()});
  }

  // Collective, and ordered as Run is. Replaces `floats` by the sum over those ranks.
  absl::Status SumFor(ParamId id, const Buffer& floats, const std::string& label) {
    return RunFor(id, {.kind = Collective::Kind::kAllReduce,
                       .label = label,
                       .receive = floats.data(),
                       .bytes = floats.size(),
                       .scalar = Scalar::kFloat32});
  }

  // Collective, and ordered as Run is. Rank i's `sends[j]` becomes rank j's `receives[i]`. The
  // pieces may differ in size, and those that are sent may overlap. `bytes` is the size of all
  // ranks' pieces together, on which the ranks must agree.
  absl::Status AllToAll(std::vector<Piece> sends, std::vector<Piece> receives, int64_t bytes,
                        const std::string& label) {
    const int ranks = context_.layout.world_size();
    if (ranks == 1 || std::ssize(sends) != ranks || std::ssize(receives) != ranks) {
      return absl::InvalidArgumentError(
          absl::StrCat(label, " needs several ranks, and a piece for each"));
    }
    return Run({.kind = Collective::Kind::kAllToAll,
                .label = label,
                .bytes = bytes,
                .sends = std::move(sends),
                .receives = std::move(receives)},
               *context_.group.gather);
  }

  // Collective, and blocks. Returns every rank's `own`, which must have one length, in rank order.
  absl::StatusOr<std::vector<int64_t>> Exchange(const std::vector<int64_t>& own,
                                                const std::string& label) {
    return shardline::Exchange<int64_t>(*context_.group.control, label, own);
  }

  // Collective, and blocks. Returns on all ranks the error of the first rank whose `own` is one.
  // Such an error leaves the engine usable.
  absl::Status Agree(const absl::Status& own, const std::string& label) {
    return Lockstep(context_.group.control.get(), label).Agree(own);
  }

  // As SymmetricMemory::shortfall, and empty if none was asked for.
  std::string symmetric_shortfall() const {
    const SymmetricMemory* memory = context_.shard_group().symmetric_memory.get();
    return memory == nullptr ? "" : memory->shortfall();
  }

 private:
  // The ranks with the same experts have no communicator, but are reached in two steps.
  absl::Status RunFor(ParamId id, const Collective& call) {
    if (static_cast<size_t>(id) >= context_.layout.size()) {
      return absl::InvalidArgumentError(
          absl::StrCat("there is no parameter ", static_cast<int>(id)));
    }
    if (context_.layout.world_size() == 1) return absl::OkStatus();
    const int domain = context_.layout[id].domain;
    if (domain == 0) return Run(call, *context_.group.gather);
    if (const auto& replicas = context_.subgroups.replicas[domain].reduce) {
      SHARDLINE_RETURN_IF_ERROR(RunOn(context_.replicate, call, *replicas));
    }
    return Run(call, *context_.shard_group(domain).gather);
  }

  absl::Status RunOn(Stream& stream, Collective collective, Communicator& ranks) {
    stream.WaitFor(context_.compute);
    ranks.Launch(stream, std::move(collective));
    context_.compute.WaitFor(stream);
    return context_.compute.status();
  }

  const Context& context_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_ENGINE_GROUP_H_
