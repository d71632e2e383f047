#include "comm/testing/fake_nccl.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "comm/hosts/checked_channel.h"
#include "core/testing/fake_cuda.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;

// What a communicator's kernels share.
struct Wire {
  std::unique_ptr<Channel> channel;
  std::atomic<bool> connected = false;
  absl::Notification aborted;
};

struct Call {
  Collective collective;
  CUstream stream;
};

}  // namespace
}  // namespace shardline

// NOLINTNEXTLINE(readability-identifier-naming): nccl.h declares it.
struct ncclComm {
  shardline::FakeGpu& gpu;
  int rank;
  int size;
  std::shared_ptr<shardline::Wire> wire = std::make_shared<shardline::Wire>();
  void* memory = gpu.Allocate(1, /*pinned=*/false);
  std::atomic<bool> in_use = false;
  ncclResult_t error = ncclSuccess;
  int polls_left = 0;
  bool launch_is_blocked = false;
  absl::AnyInvocable<void()> pending;  // What NCCL's own thread does meanwhile.
};

namespace shardline {
namespace {

// One thread's calls between ncclGroupStart and ncclGroupEnd.
struct OpenGroup {
  int depth = 0;
  ncclComm_t comm = nullptr;
  std::vector<Call> calls;
  bool has_transfers = false;  // The last of `calls` is made of them.
  std::vector<ncclComm_t> aborted;
};
thread_local OpenGroup group;

template <typename Body>
ncclResult_t On(ncclComm_t comm, const char* function, Body body) {
  if (comm->in_use.exchange(true)) comm->gpu.Violation("two threads call one communicator");
  auto result = static_cast<ncclResult_t>(comm->gpu.Enter(function));
  if (result == ncclSuccess) result = body();
  comm->in_use = false;
  return result;
}

template <typename Body>
ncclResult_t WhenReady(ncclComm_t comm, const char* function, Body body) {
  return On(comm, function, [&] {
    if (comm->pending == nullptr && comm->wire->connected) {
      return comm->error != ncclSuccess ? comm->error : body();
    }
    comm->gpu.Violation(absl::StrCat(function, " comes before the last call has ended"));
    return ncclInvalidArgument;
  });
}

template <typename Body>
ncclResult_t InContext(const char* function, Body body) {
  FakeGpu* gpu = CurrentFakeGpu();
  if (gpu == nullptr) return ncclUnhandledCudaError;
  const auto result = static_cast<ncclResult_t>(gpu->Enter(function));
  return result != ncclSuccess ? result : body(*gpu);
}

ncclResult_t Later(ncclComm_t comm, absl::AnyInvocable<void()> work) {
  comm->pending = std::move(work);
  comm->polls_left = 2;
  comm->launch_is_blocked = comm->gpu.Enter("nccl launch") != 0;
  return ncclInProgress;
}

ReduceOp OpOf(ncclRedOp_t op) { return op == ncclAvg ? ReduceOp::kAverage : ReduceOp::kSum; }

bool IsSet(const char* variable) {
  return std::getenv(variable) != nullptr;  // NOLINT(concurrency-mt-unsafe)
}

// The memory that a call reads, and that which it writes.
std::vector<Piece> Inputs(const Collective& call, int size) {
  if (call.kind == Kind::kAllToAll) return call.sends;
  return {Piece(static_cast<char*>(const_cast<void*>(call.send)), call.send_bytes(size))};
}

std::vector<Piece> Outputs(const Collective& call, int size) {
  if (call.kind == Kind::kAllToAll) return call.receives;
  return {Piece(static_cast<char*>(call.receive), call.receive_bytes(size))};
}

// The data goes through copies, so that memory is locked only briefly.
void RunKernel(FakeGpu& gpu, Wire& wire, const Collective& call) {
  const auto copy = [&](const std::vector<Piece>& pieces) {
    const absl::MutexLock lock(&gpu.memory_mutex);
    std::vector<std::vector<char>> copies;
    copies.reserve(pieces.size());
    for (const Piece piece : pieces) copies.emplace_back(piece.begin(), piece.end());
    return copies;
  };
  const std::vector<Piece> outputs = Outputs(call, wire.channel->size());
  std::vector<std::vector<char>> sends = copy(Inputs(call, wire.channel->size()));
  std::vector<std::vector<char>> receives = copy(outputs);
  Collective staged = call;
  if (call.kind == Kind::kAllToAll) {
    staged.sends.assign(sends.begin(), sends.end());
    staged.receives.assign(receives.begin(), receives.end());
  } else {
    staged.send = sends.front().data();
    staged.receive = receives.front().data();
  }
  if (gpu.Enter("nccl kernel") != 0 || !wire.channel->Run(staged).ok()) {
    wire.aborted.WaitForNotification();
    for (std::vector<char>& garbage : receives) std::ranges::fill(garbage, 1);
  }
  const absl::MutexLock lock(&gpu.memory_mutex);
  for (size_t i = 0; i < outputs.size(); ++i) std::ranges::copy(receives[i], outputs[i].begin());
}

void CountTraffic(ncclComm_t comm, const Collective& call) {
  const auto count = [&](int peer, int64_t bytes) {
    comm->gpu.Count(absl::StrCat("bytes to ", peer), static_cast<int>(bytes));
  };
  const int next = (comm->rank + 1) % comm->size;
  if (call.kind == Kind::kAllToAll) {
    for (int peer = 0; peer < comm->size; ++peer) count(peer, std::ssize(call.sends[peer]));
  } else if (call.kind == Kind::kAllReduce) {
    count(next, 2 * call.bytes * (comm->size - 1) / comm->size);
  } else {
    count(next, call.bytes * (call.kind == Kind::kBroadcast ? 1 : comm->size - 1));
  }
}

void Submit(ncclComm_t comm, const Call& call) {
  const Collective& c = call.collective;
  CountTraffic(comm, c);
  std::vector<Access> accesses;
  for (const Piece in : Inputs(c, comm->size))
    accesses.push_back({in.data(), std::ssize(in), false});
  for (const Piece out : Outputs(c, comm->size)) {
    accesses.push_back({out.data(), std::ssize(out), true});
  }
  comm->gpu.Submit(call.stream,
                   {"a collective", std::move(accesses),
                    [&gpu = comm->gpu, wire = comm->wire, c] { RunKernel(gpu, *wire, c); },
                    /*collective=*/true});
}

ncclResult_t Add(ncclComm_t comm, const char* function, CUstream stream, Collective collective) {
  return WhenReady(comm, function, [&] {
    if (group.depth == 0) return ncclInvalidUsage;  // Shardline always opens a group.
    if (collective.op == ReduceOp::kAverage) comm->gpu.Count("averages, which rule out NVLS", 1);
    if (collective.op == ReduceOp::kAverage && comm->size == 1)
      comm->gpu.Violation("a lone average may be wrong");
    group.comm = comm;
    group.has_transfers = false;
    group.calls.push_back({std::move(collective), stream});
    return ncclSuccess;
  });
}

int64_t Bytes(size_t count, ncclDataType_t type) {
  return static_cast<int64_t>(count) * (type == ncclFloat32 ? 4 : 1);
}

// Sends and receives that follow each other become one all-to-all, so every rank must have some. A
// second piece for the same peer starts another.
ncclResult_t AddTransfer(ncclComm_t comm, const char* function, CUstream stream, int peer,
                         std::vector<Piece> Collective::* side, Piece piece) {
  return WhenReady(comm, function, [&] {
    if (group.depth == 0 || peer < 0 || peer >= comm->size) return ncclInvalidUsage;
    if (!group.has_transfers || !(group.calls.back().collective.*side)[peer].empty()) {
      const std::vector<Piece> none(comm->size);
      group.calls.push_back({{.kind = Kind::kAllToAll, .sends = none, .receives = none}, stream});
    }
    group.comm = comm;
    group.has_transfers = true;
    (group.calls.back().collective.*side)[peer] = piece;
    return ncclSuccess;
  });
}

// Freeing a communicator's memory waits for all kernels on the GPU.
void Reclaim(ncclComm_t comm) {
  comm->gpu.Free(comm->memory);
  comm->gpu.Track("communicator", -1);
  delete comm;
}

}  // namespace

NcclApi FakeNcclApi() {
#define SHARDLINE_ADDRESS(name) &::name,
  return {SHARDLINE_NCCL_FUNCTIONS(SHARDLINE_ADDRESS)};
#undef SHARDLINE_ADDRESS
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  return InContext("ncclGetVersion", [&](FakeGpu& gpu) {
    *version = gpu.options().nccl_version;
    return ncclSuccess;
  });
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "a simulated error"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return InContext("ncclGetUniqueId", [&](FakeGpu&) {
    *id = {};
    absl::StrCat("nccl-", getpid(), "-", std::random_device()()).copy(id->internal, 90);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return InContext("ncclCommInitRankConfig", [&](FakeGpu& gpu) {
    if (config->blocking != 0 || IsSet("NCCL_COMM_BLOCKING")) {
      gpu.Violation("a communicator that blocks cannot be aborted");
    }
    if (gpu.options().nccl_version < NCCL_VERSION(2, 27, 0)) {
      gpu.Violation("this release mixes up the jobs of two threads");
    }
    *comm = new ncclComm{gpu, rank, size};
    gpu.Track("communicator", 1);
    if (gpu.Enter("nccl start") != 0) return ncclInProgress;
    ConnectionOptions options;
    options.set_name(id.internal);
    options.set_rank(rank);
    options.set_size(size);
    options.set_timeout_s(600);
    options.set_slot_bytes(1 << 16);
    std::thread([options, wire = (*comm)->wire] {
      const auto connection = Connection::Create(options);
      if (!connection.ok()) return;
      wire->channel = *OpenChannel(*connection, kGatherLane);
      wire->connected = true;
    }).detach();
    return ncclInProgress;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return On(comm, "ncclCommGetAsyncError", [&] {
    if (const int error = comm->gpu.Enter("nccl background")) {
      comm->error = static_cast<ncclResult_t>(error);
    }
    if (comm->pending != nullptr && !comm->launch_is_blocked && comm->polls_left-- == 0)
      std::exchange(comm->pending, nullptr)();
    const bool busy = comm->pending != nullptr || !comm->wire->connected;
    *state = comm->error == ncclSuccess && busy ? ncclInProgress : comm->error;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return WhenReady(comm, "ncclCommFinalize", [&] { return Later(comm, [] {}); });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const ncclResult_t result = On(comm, "ncclCommAbort", [&] {
    comm->wire->aborted.Notify();
    if (comm->wire->connected) comm->wire->channel->Abort();
    if (comm->launch_is_blocked) comm->gpu.AwaitAll();  // It joins the launch's thread.
    return ncclSuccess;
  });
  if (group.depth > 0) {
    group.aborted.push_back(comm);
  } else {
    Reclaim(comm);
  }
  return result;
}

ncclResult_t ncclGroupStart() {
  FakeGpu* gpu = CurrentFakeGpu();
  const int error = gpu == nullptr ? 0 : gpu->Enter("ncclGroupStart");
  if (error == 0) ++group.depth;
  return static_cast<ncclResult_t>(error);
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  OpenGroup ended = std::exchange(group, {});
  for (ncclComm_t comm : ended.aborted) Reclaim(comm);
  if (ended.comm == nullptr) return ncclSuccess;
  return WhenReady(ended.comm, "ncclGroupEnd", [&] {
    for (const Call& call : ended.calls) ended.comm->gpu.Announce(call.stream);
    return Later(ended.comm, [comm = ended.comm, calls = std::move(ended.calls)] {
      for (const Call& call : calls) Submit(comm, call);
    });
  });
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  if (send != receive || root < 0 || root >= comm->size) return ncclInvalidArgument;
  return Add(comm, "ncclBroadcast", stream,
             {Kind::kBroadcast, "", nullptr, receive, Bytes(count, type), root});
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const int64_t bytes = Bytes(count, type);
  const auto offset = reinterpret_cast<intptr_t>(send) - reinterpret_cast<intptr_t>(receive);
  if (offset > -bytes && offset < bytes * comm->size && offset != bytes * comm->rank) {
    comm->gpu.Violation("an all-gather overlaps itself and is not in place");
  }
  return Add(comm, "ncclAllGather", stream, {Kind::kAllGather, "", send, receive, bytes});
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (send != receive || type != ncclFloat32) return ncclInvalidArgument;
  return Add(comm, "ncclAllReduce", stream,
             {Kind::kAllReduce, "", nullptr, receive, Bytes(count, type), 0, OpOf(op)});
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat32) return ncclInvalidArgument;
  return Add(comm, "ncclReduceScatter", stream,
             {Kind::kReduceScatter, "", send, receive, Bytes(count, type), 0, OpOf(op)});
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return AddTransfer(comm, "ncclSend", stream, peer, &Collective::sends,
                     Piece(static_cast<char*>(const_cast<void*>(send)), Bytes(count, type)));
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return AddTransfer(comm, "ncclRecv", stream, peer, &Collective::receives,
                     Piece(static_cast<char*>(receive), Bytes(count, type)));
}

ncclResult_t ncclMemAlloc(void** data, size_t bytes) {
  return InContext("ncclMemAlloc", [&](FakeGpu& gpu) {
    *data = gpu.Allocate(static_cast<int64_t>(bytes), /*pinned=*/false);
    return *data == nullptr ? ncclUnhandledCudaError : ncclSuccess;
  });
}

ncclResult_t ncclMemFree(void* data) {
  return InContext("ncclMemFree", [&](FakeGpu& gpu) {
    if (gpu.open().contains("communicator")) gpu.Violation("registered memory is freed");
    gpu.Free(data);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* data, size_t /*bytes*/, void** handle) {
  return WhenReady(comm, "ncclCommRegister", [&] {
    *handle = data;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* data, size_t bytes, ncclWindow_t* window,
                                    int flags) {
  *window = nullptr;
  if (bytes == 0 || flags != NCCL_WIN_COLL_SYMMETRIC) return ncclInvalidArgument;
  if (!comm->gpu.options().maps_peers) return ncclSuccess;
  if (comm->gpu.options().nccl_version < NCCL_VERSION(2, 29, 7)) {
    comm->gpu.Violation("this release cannot abort the kernels that use a window");
  }
  return WhenReady(comm, "ncclCommWindowRegister",
                   [&] { return Later(comm, [=] { *window = static_cast<ncclWindow_t>(data); }); });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace shardline
