#include "comm/testing/fake_nccl.h"

#include <unistd.h>

#include <atomic>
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
  absl::AnyInvocable<void()> pending;  // What NCCL's own thread does meanwhile.
};

namespace shardline {
namespace {

// One thread's calls between ncclGroupStart and ncclGroupEnd.
struct OpenGroup {
  int depth = 0;
  ncclComm_t comm = nullptr;
  std::vector<Call> calls;
  int transfers = 0;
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
  return ncclInProgress;
}

ReduceOp OpOf(ncclRedOp_t op) { return op == ncclAvg ? ReduceOp::kAverage : ReduceOp::kSum; }

// The data goes through copies, so that memory is locked only briefly.
void RunKernel(FakeGpu& gpu, Wire& wire, const Collective& call) {
  const int size = wire.channel->size();
  std::vector<char> send(call.send_bytes(size));
  std::vector<char> receive(call.receive_bytes(size));
  {
    const absl::MutexLock lock(&gpu.memory_mutex);
    if (!send.empty()) std::memcpy(send.data(), call.send, send.size());
    std::memcpy(receive.data(), call.receive, receive.size());
  }
  Collective staged = call;
  staged.send = send.data();
  staged.receive = receive.data();
  if (gpu.Enter("nccl kernel") != 0 || !wire.channel->Run(staged).ok()) {
    wire.aborted.WaitForNotification();
    std::ranges::fill(receive, 1);
  }
  const absl::MutexLock lock(&gpu.memory_mutex);
  std::memcpy(call.receive, receive.data(), receive.size());
}

void Submit(ncclComm_t comm, const Call& call) {
  const Collective& c = call.collective;
  comm->gpu.Submit(
      call.stream,
      {"a collective",
       {{c.send, c.send_bytes(comm->size), false}, {c.receive, c.receive_bytes(comm->size), true}},
       [&gpu = comm->gpu, wire = comm->wire, c] { RunKernel(gpu, *wire, c); },
       /*collective=*/true});
}

ncclResult_t Add(ncclComm_t comm, const char* function, CUstream stream, Collective collective) {
  return WhenReady(comm, function, [&] {
    if (group.depth == 0) return ncclInvalidUsage;  // Shardline always opens a group.
    if (collective.op == ReduceOp::kAverage && comm->size == 1)
      comm->gpu.Violation("a lone average may be wrong");
    group.comm = comm;
    group.calls.push_back({std::move(collective), stream});
    return ncclSuccess;
  });
}

int64_t Bytes(size_t count, ncclDataType_t type) {
  return static_cast<int64_t>(count) * (type == ncclFloat32 ? 4 : 1);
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
  return {SHARDLINE_NCCL_FUNCTIONS(SHARDLINE_ADDRESS) & ::ncclCommWindowRegister};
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
    if (config->blocking != 0) gpu.Violation("a communicator that blocks cannot be aborted");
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
    if (comm->pending != nullptr && comm->polls_left-- == 0)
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
  return InContext("ncclGroupStart", [](FakeGpu&) {
    ++group.depth;
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  OpenGroup ended = std::exchange(group, {});
  for (ncclComm_t comm : ended.aborted) Reclaim(comm);
  if (ended.comm == nullptr) return ncclSuccess;
  if (ended.transfers != 0) return ncclInvalidUsage;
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

// Of sends and receives it knows one pattern: a pair for each peer in turn, over adjacent pieces.
ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const int64_t bytes = Bytes(count, type);
  if (group.transfers++ != 2 * peer) return ncclInvalidUsage;
  if (peer == 0) return Add(comm, "ncclSend", stream, {Kind::kAllToAll, "", send, nullptr, bytes});
  const auto* first = static_cast<const char*>(group.calls.back().collective.send);
  return send == first + peer * bytes ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t /*stream*/) {
  return WhenReady(comm, "ncclRecv", [&] {
    if (group.transfers++ != 2 * peer + 1) return ncclInvalidUsage;
    if (peer == comm->size - 1) group.transfers = 0;
    void*& first = group.calls.back().collective.receive;
    if (peer == 0) first = receive;
    return receive == static_cast<char*>(first) + peer * Bytes(count, type) ? ncclSuccess
                                                                            : ncclInvalidUsage;
  });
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
  return WhenReady(comm, "ncclCommWindowRegister",
                   [&] { return Later(comm, [=] { *window = static_cast<ncclWindow_t>(data); }); });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace shardline
