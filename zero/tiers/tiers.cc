#include "zero/tiers/tiers.h"

#include <cstdint>
#include <utility>

#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/cpu/cpu_device.h"
#include "core/device/host_memory.h"
#include "zero/memory/footprint.h"

namespace shardline {

Tiers::Tiers(Device& device, Ledger& ledger, const Sizes& sizes, OffloadResources resources)
    : device_(device),
      ledger_(ledger),
      sizes_(sizes),
      resources_(std::move(resources)),
      weights_{nullptr, std::make_unique<Mover>(device.kernels())},
      state_{nullptr, std::make_unique<Mover>(device.kernels())},
      activations_{nullptr, std::make_unique<Mover>(device.kernels())} {}

absl::Status Tiers::Open(const EngineOptions& options, const Layout& layout, Group& group) {
  const OffloadOptions& activations = options.planner().offload_activations();
  if (!layout.offloads() && activations.tier() != Tier::DISK) return absl::OkStatus();
  if (!device_.is_host() && resources_.host == nullptr) {
    CpuDeviceOptions host;
    host.set_ranks_on_host(options.ranks_on_host());
    host.set_threads(KernelThreads(host));  // Before the place narrows the usable processors.
    place_ = HostPlace(device_.numa_node(), host.threads(), resources_.root);
    place_.StartThreads([&] { resources_.host = MakeCpuDevice(host); });
  }
  const MemoryUsage needed =
      PredictFootprint(options, layout, sizes_, device_.is_host(), Placement(layout, 0)).disk;
  const int64_t weights = needed[MemoryCategory::kWeightShards];
  absl::Status status;
  const auto open = [&](TierPath& path, const OffloadOptions& offload, int64_t bytes) {
    if (!status.ok() || offload.tier() != Tier::DISK) return;
    status = OpenDisk(path, offload.directory(), bytes, group);
  };
  open(weights_, options.offload_weights(), weights);
  open(state_, options.offload_state(), needed.total() - weights);
  open(activations_, activations, 0);
  if (status.ok()) return group.control->Run({.label = "the creation of the swap files"});
  return group.fail(status);
}

absl::Status Tiers::OpenDisk(TierPath& path, const std::string& directory, int64_t bytes,
                             const Group& group) {
  if (resources_.io == nullptr) {
    SHARDLINE_ASSIGN_OR_RETURN(resources_.io, Io::Create({}));
  }
  const int job_rank = group.control->job_rank(group.control->rank());
  SHARDLINE_ASSIGN_OR_RETURN(path.disk, SwapFile::Create(*resources_.io, directory, job_rank,
                                                         sizes_.block_bytes(), group.fail));
  SHARDLINE_RETURN_IF_ERROR(path.disk->Reserve(bytes));
  SHARDLINE_ASSIGN_OR_RETURN(auto stream, CreateHostStream());
  SHARDLINE_ASSIGN_OR_RETURN(const auto chunks, AllocateChunks(path, Sizes::kMoverChunks));
  path.mover = std::make_unique<Mover>(device_.kernels(), *path.disk, std::move(stream), chunks);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Stream>> Tiers::CreateHostStream() {
  absl::StatusOr<std::unique_ptr<Stream>> stream;
  place_.StartThreads([&] { stream = host().CreateStream(); });
  return stream;
}

absl::StatusOr<Buffer> Tiers::AllocateOnHost(int64_t bytes, std::string_view purpose) const {
  SHARDLINE_ASSIGN_OR_RETURN(Buffer memory, MapZeros(bytes, purpose));
  place_.Place(memory);
  return memory;
}

void Tiers::Synchronize() {
  for (const TierPath* path : {&weights_, &state_, &activations_}) {
    if (path->mover != nullptr) path->mover->Synchronize();
  }
}

void Tiers::CloseState() {
  for (TierPath* path : {&state_, &activations_}) {
    path->mover.reset();
    path->disk.reset();
    for (const Buffer& memory : std::exchange(path->registered, {})) {
      resources_.io->Unregister(memory);
    }
  }
}

absl::StatusOr<std::vector<Buffer>> Tiers::AllocateChunks(TierPath& path, int count) {
  const auto pin = [&](int64_t bytes, std::string_view purpose) {
    return device_.AllocatePinnedSlabs(bytes, purpose);
  };
  const int64_t bytes = count * sizes_.chunk_bytes;
  SHARDLINE_ASSIGN_OR_RETURN(Buffer memory,
                             ledger_.Allocate(MemoryCategory::kStaging, bytes + kPageBytes,
                                              "staging buffers", {pin, Memory::kHost}));
  if (device_.is_host()) memory = KeepFromChildren(memory);
  const auto address = reinterpret_cast<intptr_t>(memory.data());
  memory = memory.Slice(RoundUp(address, kPageBytes) - address, bytes);
  if (resources_.io != nullptr) resources_.io->Register(path.registered.emplace_back(memory));
  std::vector<Buffer> chunks;
  chunks.reserve(count);
  for (int i = 0; i < count; ++i) {
    chunks.push_back(memory.Slice(i * sizes_.chunk_bytes, sizes_.chunk_bytes));
  }
  return chunks;
}

std::vector<std::string> Tiers::TakeNotices() {
  return resources_.io == nullptr ? std::vector<std::string>() : resources_.io->TakeNotices();
}

}  // namespace shardline
