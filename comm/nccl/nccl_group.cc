#include "comm/nccl/nccl_group.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/collective/exchange.h"
#include "comm/health/failure.h"
#include "comm/nccl/nccl_state.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;
using Index = NcclSession::Index;

// Earlier releases keep the job of a call that does not block with the thread, and not with the
// communicator, so calls from two threads overwrite each other's.
constexpr int kOldestVersion = NCCL_VERSION(2, 27, 0);
// In earlier releases an abort neither ends the kernels that use a window nor frees it.
constexpr int kWindowVersion = NCCL_VERSION(2, 29, 7);

std::string VersionText(int code) {
  return absl::StrCat(code / 10000, ".", code / 100 % 100, ".", code % 100);
}

// As NCCL reads its variables.
bool IsSetToOne(const char* variable) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): as NCCL does.
  return text != nullptr && std::strtoll(text, nullptr, 0) == 1;
}

// Its calls go in the same log as NCCL's, and succeed only if the logs agree so far.
class WatchedChannel final : public Channel {
 public:
  explicit WatchedChannel(std::shared_ptr<NcclState> state) : state_(std::move(state)) {}

  int rank() const override { return state_->control->rank(); }
  int size() const override { return state_->control->size(); }
  int job_rank(int rank) const override { return state_->control->job_rank(rank); }
  void Abort() override { state_->control->Abort(); }

  absl::Status Run(const Collective& collective) override {
    Collective call = collective;
    call.purpose.clear();  // The ranks compare their logs.
    return state_->Watch(Describe(call), [&](uint64_t history) {
      call.purpose = collective.purpose;
      call.history = history;
      return state_->control->Run(call);
    });
  }

 private:
  const std::shared_ptr<NcclState> state_;
};

// The parts have different logs, so its calls cannot be in them. Each follows a call on the control
// channel instead, and so succeeds only if the logs of every part agree.
class EveryoneChannel final : public Channel {
 public:
  EveryoneChannel(std::shared_ptr<NcclState> state, std::unique_ptr<Channel> channel,
                  FailGroup fail)
      : state_(std::move(state)), channel_(std::move(channel)), fail_(std::move(fail)) {}

  int rank() const override { return channel_->rank(); }
  int size() const override { return channel_->size(); }
  int job_rank(int rank) const override { return channel_->job_rank(rank); }
  void Abort() override { channel_->Abort(); }

  absl::Status Run(const Collective& call) override {
    SHARDLINE_RETURN_IF_ERROR(
        WatchedChannel(state_).Run({.label = call.label, .purpose = call.purpose}));
    absl::Status status = channel_->Run(call);
    if (status.ok() || absl::IsInvalidArgument(status)) return status;
    status = fail_(status);
    state_->watchdog->Fail(status);
    return status;
  }

 private:
  const std::shared_ptr<NcclState> state_;
  const std::unique_ptr<Channel> channel_;
  const FailGroup fail_;
};

// One of the session's communicators, and this rank's place in it.
struct Seat {
  Index index;
  int rank;
  int size;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<NcclState> state, Seat seat, Buffer token)
      : state_(std::move(state)),
        api_(state_->session->api()),
        seat_(seat),
        token_(std::move(token)) {}

  int rank() const override { return seat_.rank; }
  int size() const override { return seat_.size; }

  void Abort() override {
    const Channel& control = *state_->control;
    state_->watchdog->Fail(ToStatus(MakeFailure(Failure::EXIT, control.job_rank(control.rank()))));
  }

  void LaunchTogether(Stream& stream, std::vector<Collective> calls) override {
    if (calls.empty()) return;
    // The ranks compare it, so it leaves out the sizes of a rank's own pieces.
    const auto describe = [](std::string* text, Collective& call) {
      std::vector<Piece> sends = std::exchange(call.sends, {});
      std::vector<Piece> receives = std::exchange(call.receives, {});
      *text += Describe(call);
      call.sends = std::move(sends);
      call.receives = std::move(receives);
    };
    const std::string description = absl::StrJoin(calls.begin(), calls.end(), " and ", describe);
    const auto launch = [&](ncclComm_t comm) {
      ncclResult_t result = api_.ncclGroupStart();
      if (result != ncclSuccess) return result;
      for (const Collective& call : calls) {
        if (Succeeded(result)) result = Add(call, comm, CudaStream::From(stream).handle());
      }
      const ncclResult_t ended = api_.ncclGroupEnd();  // Also after an error.
      return Succeeded(result) ? ended : result;
    };
    state_->Launch(seat_.index, stream, description, launch);
  }

 private:
  static bool Succeeded(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
  }

  ncclResult_t Add(const Collective& call, ncclComm_t comm, CUstream stream) const {
    if (call.kind == Kind::kBarrier) {
      return api_.ncclAllReduce(token_.data(), token_.data(), 1, ncclFloat32, ncclSum, comm,
                                stream);
    }
    if (call.bytes == 0) return ncclSuccess;
    const bool fp32 = call.scalar == Scalar::kUntyped || call.scalar == Scalar::kFloat32;
    if (call.reduces() && (!fp32 || call.op > ReduceOp::kAverage)) return ncclInvalidArgument;
    const size_t floats = call.bytes / sizeof(float);
    // Up to 2.29.3, NCCL's average on one rank leaves the last elements of some lengths unwritten.
    const ncclRedOp_t op = call.op == ReduceOp::kAverage && size() > 1 ? ncclAvg : ncclSum;
    switch (call.kind) {
      case Kind::kBroadcast:
        return api_.ncclBroadcast(call.receive, call.receive, call.bytes, ncclUint8, call.root,
                                  comm, stream);
      case Kind::kAllGather:
        return AddAllGather(call, comm, stream);
      case Kind::kReduceScatter:
        return api_.ncclReduceScatter(call.send, call.receive, floats, ncclFloat32, op, comm,
                                      stream);
      case Kind::kAllReduce:
        return api_.ncclAllReduce(call.receive, call.receive, floats, ncclFloat32, op, comm,
                                  stream);
      case Kind::kAllToAll:
        return AddAllToAll(call, comm, stream);
      default:
        return ncclInvalidArgument;
    }
  }

  ncclResult_t AddAllGather(const Collective& call, ncclComm_t comm, CUstream stream) const {
    ncclResult_t result =
        api_.ncclAllGather(call.send, call.receive, call.bytes, ncclUint8, comm, stream);
    for (const auto& [send, receive, bytes] : call.further) {
      if (Succeeded(result))
        result = api_.ncclAllGather(send, receive, bytes, ncclUint8, comm, stream);
    }
    return result;
  }

  ncclResult_t AddAllToAll(const Collective& call, ncclComm_t comm, CUstream stream) const {
    ncclResult_t result = ncclSuccess;
    for (int peer = 0; peer < size() && Succeeded(result); ++peer) {
      const auto piece = [&](const std::vector<Piece>& pieces, const void* even) {
        if (!pieces.empty()) return pieces[peer];
        return Piece(static_cast<char*>(const_cast<void*>(even)) + peer * call.bytes, call.bytes);
      };
      if (const Piece out = piece(call.sends, call.send); !out.empty()) {
        result = api_.ncclSend(out.data(), out.size(), ncclUint8, peer, comm, stream);
      }
      if (const Piece in = piece(call.receives, call.receive); !in.empty() && Succeeded(result)) {
        result = api_.ncclRecv(in.data(), in.size(), ncclUint8, peer, comm, stream);
      }
    }
    return result;
  }

  const std::shared_ptr<NcclState> state_;
  const NcclApi& api_;
  const Seat seat_;
  const Buffer token_;  // NCCL has no barrier, so this float is summed.
};

class NcclMemory final : public SymmetricMemory {
 public:
  NcclMemory(std::shared_ptr<NcclState> state, Index index, int version)
      : state_(std::move(state)), index_(index), version_(version) {}

  absl::StatusOr<Buffer> Allocate(int64_t bytes, std::string_view purpose) override {
    const int64_t padded = RoundUp(std::max<int64_t>(bytes, 1), NCCL_WIN_REQUIRED_ALIGNMENT);
    SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory, state_->session->Allocate(padded, purpose));
    const std::string what = absl::StrCat("the registration of ", purpose, " (", bytes, " bytes)");
    SHARDLINE_RETURN_IF_ERROR(
        state_->Watch(what, [&](uint64_t) { return Register(memory, what); }));
    return memory.Slice(0, bytes);
  }

  std::string shortfall() const override { return shortfall_; }

 private:
  // The communicator's end undoes it.
  absl::Status Register(const Buffer& memory, const std::string& what) {
    NcclSession& session = *state_->session;
    const NcclApi& api = session.api();
    const bool has_windows = version_ >= kWindowVersion;
    if (has_windows) {
      SHARDLINE_RETURN_IF_ERROR(session.Run(index_, what, [&](ncclComm_t comm) {
        return api.ncclCommWindowRegister(comm, memory.data(), memory.size(), &session.window,
                                          NCCL_WIN_COLL_SYMMETRIC);
      }));
      if (std::exchange(session.window, nullptr) != nullptr) return absl::OkStatus();
    }
    void* handle = nullptr;
    SHARDLINE_RETURN_IF_ERROR(session.Run(index_, what, [&](ncclComm_t comm) {
      return api.ncclCommRegister(comm, memory.data(), memory.size(), &handle);
    }));
    shortfall_ = absl::StrCat(
        has_windows ? "NCCL finds that these GPUs cannot map each other's memory"
                    : absl::StrCat("peer-mapped buffers need NCCL ", VersionText(kWindowVersion),
                                   " and this is ", VersionText(version_)),
        handle != nullptr ? "; gathers use registered buffers"
                          : "; it registers no buffers either, so gathers use ordinary ones");
    return absl::OkStatus();
  }

  const std::shared_ptr<NcclState> state_;
  const Index index_;
  const int version_;
  std::string shortfall_;
};

absl::StatusOr<int> AgreedVersion(const NcclSession& session, Channel& control) {
  int version = 0;
  SHARDLINE_RETURN_IF_ERROR(
      session.Call("telling its version", [&] { return session.api().ncclGetVersion(&version); }));
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<int> all,
                             Exchange<int>(control, "the comparison of NCCLs", {&version, 1}));
  for (int rank = 0; rank < control.size(); ++rank) {
    if (all[rank] == all[0] && all[rank] >= kOldestVersion) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "rank ", control.job_rank(rank), " has NCCL ", VersionText(all[rank]),
        ", and Shardline needs ",
        all[rank] == all[0] ? VersionText(kOldestVersion) + " or later"
                            : absl::StrCat("the same on all ranks: rank ", control.job_rank(0),
                                           " has ", VersionText(all[0]))));
  }
  return version;
}

absl::Status RefuseBlocking(const NcclState& state) {
  return state.Watch("the check of NCCL's variables", [](uint64_t) {
    if (!IsSetToOne("NCCL_COMM_BLOCKING")) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "NCCL_COMM_BLOCKING is 1, and a call that blocks cannot be ended when a rank is lost. "
        "Unset it");
  });
}

absl::StatusOr<bool> OrdersLaunches(Channel& control) {
  const int own = IsSetToOne("NCCL_LAUNCH_ORDER_IMPLICIT") ? 1 : 0;
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<int> all,
                             Exchange<int>(control, "the choice of communicators", {&own, 1}));
  return std::ranges::min(all) == 1;
}

// Collective among all ranks of the group. Each makes a communicator with the `ranks` of its
// subgroup, at an address that the first of them chooses.
absl::StatusOr<Seat> Connect(const std::shared_ptr<NcclState>& state,
                             const std::vector<int>& ranks) {
  WatchedChannel control(state);
  NcclSession& session = *state->session;
  Seat seat = {.rank = static_cast<int>(std::ranges::find(ranks, control.rank()) - ranks.begin()),
               .size = static_cast<int>(ranks.size())};
  ncclUniqueId own = {};
  SHARDLINE_RETURN_IF_ERROR(state->Watch("the choice of NCCL's address", [&](uint64_t) {
    if (seat.rank != 0) return absl::OkStatus();
    return session.Call("choosing an address", [&] { return session.api().ncclGetUniqueId(&own); });
  }));
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<ncclUniqueId> ids,
                             Exchange<ncclUniqueId>(control, "NCCL's address", {&own, 1}));
  SHARDLINE_RETURN_IF_ERROR(state->Watch("the start of NCCL", [&](uint64_t) -> absl::Status {
    SHARDLINE_ASSIGN_OR_RETURN(seat.index,
                               session.Connect(ids[ranks.front()], seat.rank, seat.size));
    return absl::OkStatus();
  }));
  return seat;
}

// The hosts of a subgroup of `ranks`, in its own numbers.
std::vector<std::vector<int>> HostsAmong(const std::vector<std::vector<int>>& hosts,
                                         const std::vector<int>& ranks) {
  std::vector<std::vector<int>> among;
  for (const std::vector<int>& host : hosts) {
    std::vector<int> members;
    for (const int rank : host) {
      const auto found = std::ranges::lower_bound(ranks, rank);
      if (found != ranks.end() && *found == rank)
        members.push_back(static_cast<int>(found - ranks.begin()));
    }
    if (!members.empty()) among.push_back(std::move(members));
  }
  std::ranges::sort(among);
  return among;
}

bool SpanEquallyManyHosts(const std::vector<std::vector<int>>& hosts,
                          const std::vector<int>& colors) {
  std::map<int, std::set<size_t>> spans;
  for (size_t host = 0; host < hosts.size(); ++host) {
    for (const int rank : hosts[host]) spans[colors[rank]].insert(host);
  }
  return std::ranges::all_of(
      spans, [&](const auto& span) { return span.second.size() == spans.begin()->second.size(); });
}

// Makes the group's communicators and those of its subgroups.
struct SubgroupMaker {
  // Collective. `first` is a communicator of `ranks`. Gathers and reductions share it unless two
  // could overlap.
  absl::StatusOr<Subgroup> Make(Seat first, const std::vector<int>& ranks, SubgroupUse use) const {
    Subgroup subgroup = {.hosts = HostsAmong(hosts, ranks)};
    Seat second = first;
    if (use == SubgroupUse::kShards && state->may_overlap) {
      SHARDLINE_ASSIGN_OR_RETURN(second, Connect(state, ranks));
    }
    if (use != SubgroupUse::kReplicas) {
      SHARDLINE_ASSIGN_OR_RETURN(subgroup.gather, Wrap(first));
    }
    if (use != SubgroupUse::kGathers) {
      SHARDLINE_ASSIGN_OR_RETURN(subgroup.reduce, Wrap(second));
    }
    // The barriers' tokens are used on other streams.
    SHARDLINE_RETURN_IF_ERROR(device->compute_stream().Synchronize());
    if (use == SubgroupUse::kShards && symmetric_memory) {
      subgroup.symmetric_memory = std::make_unique<NcclMemory>(state, first.index, version);
    }
    return subgroup;
  }

  absl::StatusOr<std::unique_ptr<Communicator>> Wrap(Seat seat) const {
    SHARDLINE_ASSIGN_OR_RETURN(const Buffer token, device->Allocate(sizeof(float), "barriers"));
    device->kernels().Fill(device->compute_stream(), token.data(), 0, token.size());
    return std::make_unique<NcclCommunicator>(state, seat, token);
  }

  // Group::split.
  absl::StatusOr<Subgroup> operator()(const std::vector<int>& colors, SubgroupUse use) const {
    WatchedChannel control(state);
    SHARDLINE_ASSIGN_OR_RETURN(const std::vector<int> ranks, AgreeOnSplit(control, colors, use));
    SHARDLINE_ASSIGN_OR_RETURN(const Seat first, Connect(state, ranks));
    SHARDLINE_ASSIGN_OR_RETURN(Subgroup subgroup, Make(first, ranks, use));
    // The number of hosts decides which calls a reduction makes, and all subgroups share one log.
    if (!SpanEquallyManyHosts(hosts, colors)) subgroup.hosts.clear();
    return subgroup;
  }

  std::shared_ptr<NcclState> state;
  CudaDevice* device;
  std::vector<std::vector<int>> hosts;
  int version;
  bool symmetric_memory;
};

}  // namespace

// 1. Start the watchdog on the host's gather channel, which is free because NCCL does the gathers.
//    It comes first so that the calls below have a deadline, and one rank's error reaches all.
// 2. Compare the ranks' versions of NCCL, before any rank waits inside it.
// 3. Make the first communicator. Only then has NCCL put the variables of its configuration files
// into the environment.
absl::StatusOr<Group> ConnectNcclGroup(const NcclOptions& options, const NcclApi& api,
                                       CudaDevice& device, HostChannels channels) {
  if (!(options.timeout_s() > 0)) return absl::InvalidArgumentError("timeout_s must be positive");
  const auto state = std::make_shared<NcclState>(api, device.context(), channels, options);
  Group group;
  group.control = std::make_unique<WatchedChannel>(state);
  if (channels.everyone != nullptr) {
    group.everyone =
        std::make_unique<EveryoneChannel>(state, std::move(channels.everyone), channels.fail);
  }
  group.background = std::move(channels.background);
  group.fail = std::move(channels.fail);  // The watchdogs hear of it in their next heartbeat.
  group.one_order = true;
  group.timeout = absl::Seconds(options.timeout_s());
  SHARDLINE_ASSIGN_OR_RETURN(const int version, AgreedVersion(*state->session, *group.control));
  SHARDLINE_RETURN_IF_ERROR(RefuseBlocking(*state));
  std::vector<int> ranks(group.control->size());
  std::iota(ranks.begin(), ranks.end(), 0);
  SHARDLINE_ASSIGN_OR_RETURN(const Seat first, Connect(state, ranks));
  SHARDLINE_RETURN_IF_ERROR(RefuseBlocking(*state));
  SHARDLINE_ASSIGN_OR_RETURN(state->may_overlap, OrdersLaunches(*group.control));
  const SubgroupMaker maker = {state, &device, std::move(channels.hosts), version,
                               options.symmetric_memory()};
  SHARDLINE_ASSIGN_OR_RETURN(static_cast<Subgroup&>(group),
                             maker.Make(first, ranks, SubgroupUse::kShards));
  group.split = maker;
  return group;
}

}  // namespace shardline
