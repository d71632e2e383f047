#include "zero/state/buffer_table.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "core/device/host_memory.h"

namespace shardline {
namespace {

// Whether the caller's tensors may lie in it. A forked child can read those without the engine.
bool IsShownToCaller(MemoryCategory category) {
  return category == MemoryCategory::kWholeWeights || category == MemoryCategory::kWeightShards ||
         category == MemoryCategory::kGatheredWeights;
}

}  // namespace

BufferTable::BufferTable(const Context& context, MemoryCategory category, std::string purpose,
                         Extent extent, Precision precision, MemoryKind kind)
    : context_(context),
      category_(category),
      purpose_(std::move(purpose)),
      extent_(extent),
      precision_(precision),
      kind_(kind),
      buffers_(context.layout.size()),
      regions_(kind == MemoryKind::kDisk ? context.layout.size() : 0),
      relocated_(context.layout.size()),
      parked_(context.layout.size()) {}

Tiers::TierPath& BufferTable::path() const {
  return category_ == MemoryCategory::kWeightShards ? context_.tiers.weights()
                                                    : context_.tiers.state();
}

DType BufferTable::Type(ParamId id) const {
  const Param& param = context_.layout[id];
  switch (precision_) {
    case Precision::kOfParam:
      return param.dtype;
    case Precision::kOfGradient:
      return param.gradient_dtype;
    case Precision::kOfFirstMoment:
      return param.moment_dtypes[0];
    case Precision::kOfSecondMoment:
      return param.moment_dtypes[1];
    case Precision::kFloat32:
      break;
  }
  return DType::kFloat32;
}

int64_t BufferTable::Bytes(ParamId id) const {
  const int shards = extent_ == Extent::kWhole ? context_.layout.owners(id) : 1;
  return shards * BytesOf(Type(id), context_.layout[id].shard_numel);
}

absl::Status BufferTable::Ensure(std::span<const ParamId> ids) {
  if (kind_ == MemoryKind::kDisk) return EnsureOnDisk(ids);
  std::vector<ParamId> present(ids.begin(), ids.end());
  std::erase_if(present, [&](ParamId id) { return parked_[id].parked; });
  return Allocate(present);
}

absl::Status BufferTable::Allocate(std::span<const ParamId> ids) {
  for (int domain = 0; domain < std::ssize(context_.layout.domains()); ++domain) {
    SHARDLINE_RETURN_IF_ERROR(AllocateFor(domain, ids));
  }
  return absl::OkStatus();
}

absl::Status BufferTable::AllocateFor(int domain, std::span<const ParamId> ids) {
  std::vector<ParamId> missing;
  int64_t bytes = 0;
  for (const ParamId id : ids) {
    if (buffers_[id] || context_.layout[id].domain != domain) continue;
    missing.push_back(id);
    bytes += Bytes(id);
  }
  if (missing.empty()) return absl::OkStatus();

  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory,
                             AllocateIn(kind_, context_, category_, bytes, purpose_, domain));
  if (on_device()) context_.kernels.Fill(context_.compute, memory.data(), 0, bytes);
  int64_t offset = 0;
  for (const ParamId id : missing) {
    buffers_[id] = memory.Slice(offset, Bytes(id));
    offset += Bytes(id);
  }
  return absl::OkStatus();
}

absl::Status BufferTable::EnsureOnDisk(std::span<const ParamId> ids) {
  SwapFile& disk = *path().disk;
  for (const ParamId id : ids) {
    if (regions_[id] != nullptr) continue;
    SHARDLINE_ASSIGN_OR_RETURN(regions_[id], disk.Add(absl::StrCat("the ", purpose_, " of '",
                                                                   context_.layout[id].name, "'"),
                                                      BytesOf(Type(id), context_.layout.Owned(id)),
                                                      context_.sizes.block_bytes(Type(id))));
  }
  return absl::OkStatus();
}

void BufferTable::Clear() { std::ranges::fill(buffers_.all(), Buffer()); }

absl::Status BufferTable::Move(ParamId id, Tier tier) {
  if (const Location now = Locate(id); !now || now.tier == tier) return absl::OkStatus();
  Stream& stream = context_.compute;
  Mover& mover = *path().mover;
  if (const RelocatedShard relocated = std::exchange(relocated_[id], {}); relocated.memory) {
    mover.Save(stream, relocated.memory.data(), Locate(id));
    mover.Finish(stream);
    SHARDLINE_RETURN_IF_ERROR(stream.Synchronize());
  }
  if (Locate(id).tier == tier) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer memory,
      AllocateIn(MemoryKindOf(tier, /*pinned=*/true), context_, category_, Bytes(id), purpose_));
  mover.Load(stream, Locate(id), memory.data());
  relocated_[id] = {memory, tier};
  return stream.Synchronize();
}

absl::Status BufferTable::Park(bool pinned, absl::FunctionRef<bool(ParamId)> has_values) {
  const auto room = [&](ParamId id) {
    return has_values(id) ? BytesOf(Type(id), context_.layout[id].shard_numel) : 0;
  };
  std::vector<ParamId> ids;
  int64_t bytes = 0;
  for (const ParamId id : context_.layout.ids()) {
    if (const Location now = Locate(id); !now || now.tier != Tier::DEVICE) continue;
    ids.push_back(id);
    bytes += room(id);
  }
  Buffer memory;
  if (bytes > 0) {
    SHARDLINE_ASSIGN_OR_RETURN(
        memory, AllocateIn(MemoryKindOf(Tier::HOST, pinned), context_, category_, bytes, purpose_));
  }
  std::vector<Buffer> places;
  int64_t offset = 0;
  for (const ParamId id : ids) {
    places.push_back(room(id) > 0 ? memory.Slice(offset, room(id)) : Buffer());
    offset += room(id);
    if (const Location from = Locate(id); places.back() && from.bytes > 0) {
      context_.kernels.Copy(context_.compute, from.data, places.back().data(), from.bytes);
    }
  }
  SHARDLINE_RETURN_IF_ERROR(context_.compute.Synchronize());
  for (size_t i = 0; i < ids.size(); ++i) {
    parked_[ids[i]] = {std::move(places[i]), /*parked=*/true};
    (on_device() ? buffers_[ids[i]] : relocated_[ids[i]].memory) = {};
    has_parked_ = true;
  }
  return absl::OkStatus();
}

absl::Status BufferTable::Unpark() {
  if (!has_parked_) return absl::OkStatus();
  std::vector<ParamId> ids = context_.layout.ids();
  std::erase_if(ids, [&](ParamId id) { return !parked_[id].parked; });
  if (on_device()) {
    SHARDLINE_RETURN_IF_ERROR(Allocate(ids));
  } else {
    std::vector<Buffer> places(ids.size());  // An error frees them all.
    for (size_t i = 0; i < ids.size(); ++i) {
      SHARDLINE_ASSIGN_OR_RETURN(
          places[i], AllocateIn(MemoryKind::kDevice, context_, category_, Bytes(ids[i]), purpose_));
      context_.kernels.Fill(context_.compute, places[i].data(), 0, places[i].size());
    }
    for (size_t i = 0; i < ids.size(); ++i) relocated_[ids[i]].memory = std::move(places[i]);
  }
  std::vector<Buffer> sources;  // They must outlive the copies.
  for (const ParamId id : ids) {
    const Buffer& from = sources.emplace_back(std::exchange(parked_[id], {}).memory);
    if (const Location to = Locate(id); from && to.bytes > 0) {
      context_.kernels.Copy(context_.compute, from.data(), to.data, to.bytes);
    }
  }
  has_parked_ = false;
  return context_.compute.Synchronize();
}

Location BufferTable::Locate(ParamId id) const {
  const int64_t bytes = BytesOf(Type(id), context_.layout.Owned(id));
  if (parked_[id].parked) return {Tier::HOST, bytes, parked_[id].memory.data()};
  if (const RelocatedShard& relocated = relocated_[id]; relocated.memory)
    return {relocated.tier, bytes, relocated.memory.data()};
  if (kind_ == MemoryKind::kDisk)
    return {.tier = Tier::DISK, .bytes = bytes, .region = regions_[id].get()};
  const Elements own =
      extent_ == Extent::kWhole ? context_.layout.OwnPart(id, elements(id)) : elements(id);
  return {kind_ == MemoryKind::kHost || kind_ == MemoryKind::kPinned ? Tier::HOST : Tier::DEVICE,
          bytes, static_cast<char*>(own.data)};
}

BufferTable::MemoryKind MemoryKindOf(Tier tier, bool pinned) {
  using MemoryKind = BufferTable::MemoryKind;
  if (tier == Tier::HOST) return pinned ? MemoryKind::kPinned : MemoryKind::kHost;
  return tier == Tier::DISK ? MemoryKind::kDisk : MemoryKind::kDevice;
}

absl::StatusOr<Buffer> AllocateIn(BufferTable::MemoryKind kind, const Context& context,
                                  MemoryCategory category, int64_t bytes, std::string_view purpose,
                                  int domain) {
  using MemoryKind = BufferTable::MemoryKind;
  const auto allocate = [&](int64_t size, std::string_view name) {
    switch (kind) {
      case MemoryKind::kShared:
        return context.shard_group(domain).shared_memory->Allocate(size, name);
      case MemoryKind::kSymmetric:
        return context.shard_group().symmetric_memory->Allocate(size, name);
      case MemoryKind::kHost:
        return context.tiers.AllocateOnHost(size, name);
      case MemoryKind::kPinned:
        return context.device.AllocatePinnedSlabs(size, name);
      default:
        return context.device.Allocate(size, name);
    }
  };
  const bool on_host = kind == MemoryKind::kHost || kind == MemoryKind::kPinned;
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer memory,
      context.ledger.Allocate(
          category, bytes, purpose,
          {.allocate = allocate,
           .memory = on_host ? Memory::kHost : Memory::kDevice,
           .sharers = kind == MemoryKind::kShared ? context.layout.domains()[domain].ranks : 1}));
  // What a GPU's driver has pinned is kept from children already.
  const bool is_private =
      kind == MemoryKind::kHost || (context.device.is_host() && kind != MemoryKind::kShared);
  return is_private && !IsShownToCaller(category) ? KeepFromChildren(memory) : memory;
}

}  // namespace shardline
