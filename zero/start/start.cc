#include "zero/start/start.h"

#include <algorithm>
#include <cstdint>
#include <exception>
#include <map>
#include <new>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "aio/io.h"
#include "comm/collective/exchange.h"
#include "comm/health/lockstep.h"
#include "comm/hosts/host_channels.h"
#include "comm/nccl/nccl_group.h"
#include "core/base/fingerprint.h"
#include "core/base/shared_library.h"
#include "core/base/status_macros.h"
#include "core/cpu/cpu_device.h"

namespace shardline {
namespace {

// What a rank can get ready by itself.
struct LocalParts {
  OffloadResources resources;
  std::unique_ptr<Device> device;
  CudaDevice* cuda = nullptr;
  std::optional<NcclApi> nccl;  // Only if the rank makes collectives on its GPU.
};

int DataRanks(const EngineOptions& options, int ranks) {
  return options.mesh().data_ranks() > 0 ? options.mesh().data_ranks() : ranks;
}

// Returns an exception as an error, so that the rank still takes part in the agreement.
absl::StatusOr<LocalParts> PrepareAlone(const StartRequest& request, int ranks) try {
  const EngineOptions& options = request.engine;
  LocalParts parts;
  // An engine that uses no disk starts no thread for it.
  if (options.offload_state().tier() == Tier::DISK ||
      options.offload_weights().tier() == Tier::DISK ||
      options.planner().offload_activations().tier() == Tier::DISK) {
    SHARDLINE_ASSIGN_OR_RETURN(parts.resources.io, Io::Create(request.io));
  }
  if (!request.gpu.has_value()) {
    CpuDeviceOptions cpu = request.cpu;
    cpu.set_ranks_on_host(options.ranks_on_host());
    parts.device = MakeCpuDevice(cpu);
    return parts;
  }
  const GpuRequest& gpu = *request.gpu;
  SHARDLINE_ASSIGN_OR_RETURN(const CudaApi api, LoadCudaApi(gpu.driver));
  SHARDLINE_ASSIGN_OR_RETURN(auto cuda,
                             CudaDevice::Create(api, gpu.ordinal, gpu.stream, gpu.allocator));
  parts.cuda = cuda.get();
  parts.device = std::move(cuda);
  if (DataRanks(options, ranks) > 1 || options.force_collectives()) {
    if (gpu.load_nccl) SHARDLINE_RETURN_IF_ERROR(SharedLibrary::Open(gpu.nccl).status());
    SHARDLINE_ASSIGN_OR_RETURN(parts.nccl, FindNcclApi(gpu.nccl));
  }
  return parts;
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError("the host is out of memory");
} catch (const std::exception& error) {
  return absl::InternalError(error.what());
}

// Leaves out the fields that may differ between ranks.
std::string CommonOptions(EngineOptions options) {
  options.clear_ranks_on_host();
  options.mutable_offload_state()->clear_directory();
  options.mutable_offload_weights()->clear_directory();
  if (options.has_planner())
    options.mutable_planner()->mutable_offload_activations()->clear_directory();
  return options.SerializeAsString();
}

// Leaves out those that may differ between parts too.
std::string MeshWideOptions(EngineOptions options) {
  options.clear_params();
  options.mutable_mesh()->clear_domains();
  return CommonOptions(std::move(options));
}

// Collective. All ranks return the same status.
absl::Status CompareRequests(const StartRequest& request, Channel& control) {
  struct Fingerprints {
    uint64_t mesh;
    uint64_t part;
    uint64_t gpu;
  };
  const auto of = [](const std::string& text) {
    return Fingerprint(std::as_bytes(std::span(text)));
  };
  const GpuRequest gpu = request.gpu.value_or(GpuRequest());
  const Fingerprints own = {of(MeshWideOptions(request.engine)), of(CommonOptions(request.engine)),
                            of(gpu.identity)};
  SHARDLINE_ASSIGN_OR_RETURN(
      const std::vector<Fingerprints> all,
      Exchange<Fingerprints>(control, "the comparison of options", {&own, 1}));
  const auto differs = [&](int rank, int from) {
    return absl::InvalidArgumentError(
        absl::StrCat("the options or parameters of rank ", control.job_rank(rank),
                     " differ from those of rank ", control.job_rank(from)));
  };
  // First, because the ranks must agree on what the parts are.
  for (int rank = 0; rank < control.size(); ++rank) {
    if (all[rank].mesh != all[0].mesh) return differs(rank, 0);
  }
  const int data_ranks = DataRanks(request.engine, control.size());
  std::map<uint64_t, int> owners;
  for (int rank = 0; rank < control.size(); ++rank) {
    const int job_rank = control.job_rank(rank);
    const int first = rank - rank % data_ranks;
    if (all[rank].part != all[first].part) return differs(rank, first);
    const int owner = owners.try_emplace(all[rank].gpu, job_rank).first->second;
    if (owner != job_rank && all[rank].gpu != of("")) {
      return absl::InvalidArgumentError(
          absl::StrCat("ranks ", owner, " and ", job_rank,
                       " have the same GPU. Start one rank for each GPU, with LOCAL_RANK set. ",
                       gpu.cpu_remedy));
    }
  }
  return absl::OkStatus();
}

}  // namespace

EngineOptions ChoosePath(const HostMap& map, int rank, bool on_gpu, bool always_copy, int run) {
  bool copies = always_copy;
  for (int peer = 0; peer < std::ssize(map.hosts); ++peer) {
    copies |= map.hosts[peer] != map.hosts[run > 0 ? peer - peer % run : 0];
  }
  EngineOptions options;
  options.set_share_memory(!copies && !on_gpu);
  options.set_force_collectives(copies);
  options.set_ranks_on_host(
      static_cast<int>(std::ranges::count(map.machines, map.machines.at(rank))));
  return options;
}

absl::StatusOr<StartedEngine> StartEngine(const std::shared_ptr<Connection>& connection,
                                          const absl::StatusOr<StartRequest>& request) {
  SHARDLINE_ASSIGN_OR_RETURN(HostChannels channels, OpenHostChannels(connection));
  absl::StatusOr<LocalParts> parts =
      request.ok() ? PrepareAlone(*request, connection->topology().size()) : request.status();
  SHARDLINE_RETURN_IF_ERROR(Lockstep(channels.control.get(), "the start").Agree(parts.status()));
  SHARDLINE_RETURN_IF_ERROR(CompareRequests(*request, *channels.control));
  SHARDLINE_RETURN_IF_ERROR(
      NarrowToPart(connection, request->engine.mesh().data_ranks(), channels));

  NcclOptions nccl;
  nccl.set_timeout_s(connection->timeout_s());
  nccl.set_symmetric_memory(request->symmetric_memory);
  nccl.set_exit_after_s(request->gpu.value_or(GpuRequest()).exit_after_s);
  const std::optional<NcclApi>& api = parts->nccl;
  SHARDLINE_ASSIGN_OR_RETURN(
      Group group, api.has_value() ? ConnectNcclGroup(nccl, *api, *parts->cuda, std::move(channels))
                                   : MakeHostGroup(std::move(channels)));
  Device* device = parts->device.get();
  SHARDLINE_ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine,
                             Engine::Create(request->engine, std::move(parts->device),
                                            std::move(group), std::move(parts->resources)));
  return StartedEngine{std::move(engine), device, parts->cuda};
}

}  // namespace shardline
