#include "zero/buffer_table.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/host_memory.h"
#include "core/status_macros.h"

namespace shardline {

BufferTable::BufferTable(const Context& context, Holding holding, std::string purpose,
                         Extent extent, Precision precision, Place place)
    : context_(context),
      holding_(holding),
      purpose_(std::move(purpose)),
      extent_(extent),
      precision_(precision),
      place_(place),
      buffers_(context.layout.size()),
      regions_(place == Place::kDisk ? context.layout.size() : 0),
      guests_(context.layout.size()) {}

Tiers::Way& BufferTable::way() const {
  return holding_ == Holding::kWeightShards ? context_.tiers.weights() : context_.tiers.state();
}

DType BufferTable::Type(ParamId id) const {
  if (precision_ == Precision::kOfMoments) return context_.layout[id].moment_dtype;
  return precision_ == Precision::kFloat32 ? DType::kFloat32 : context_.layout[id].dtype;
}

int64_t BufferTable::Bytes(ParamId id) const {
  const int shards = extent_ == Extent::kWhole ? context_.layout.owners() : 1;
  return shards * context_.layout[id].shard_numel * SizeOf(Type(id));
}

absl::Status BufferTable::Ensure(std::span<const ParamId> ids) {
  if (place_ == Place::kDisk) return EnsureOnDisk(ids);
  std::vector<ParamId> missing;
  int64_t bytes = 0;
  for (const ParamId id : ids) {
    if (buffers_[id]) continue;
    missing.push_back(id);
    bytes += Bytes(id);
  }
  if (missing.empty()) return absl::OkStatus();

  SHARDLINE_ASSIGN_OR_RETURN(const Buffer memory,
                             AllocateIn(place_, context_, holding_, bytes, purpose_));
  if (place_ == Place::kDevice || place_ == Place::kSymmetric) {
    context_.kernels.Fill(context_.compute, memory.data(), 0, bytes);
  }
  int64_t offset = 0;
  for (const ParamId id : missing) {
    buffers_[id] = memory.Slice(offset, Bytes(id));
    offset += Bytes(id);
  }
  return absl::OkStatus();
}

absl::Status BufferTable::EnsureOnDisk(std::span<const ParamId> ids) {
  Disk& disk = *way().disk;
  for (const ParamId id : ids) {
    if (regions_[id] != nullptr) continue;
    SHARDLINE_ASSIGN_OR_RETURN(
        regions_[id],
        disk.Add(absl::StrCat("the ", purpose_, " of '", context_.layout[id].name, "'"),
                 context_.layout.Owned(id) * SizeOf(Type(id))));
  }
  return absl::OkStatus();
}

void BufferTable::Clear() { std::ranges::fill(buffers_.all(), Buffer()); }

absl::Status BufferTable::Move(ParamId id, Tier tier) {
  if (const Location now = Locate(id); !now || now.tier == tier) return absl::OkStatus();
  Stream& stream = context_.compute;
  Mover& mover = *way().mover;
  if (const Guest guest = std::exchange(guests_[id], {}); guest.memory) {
    const Mover::Move back = {Locate(id), guest.memory.data()};
    mover.Save(stream, {&back, 1});
    mover.Finish(stream);
    SHARDLINE_RETURN_IF_ERROR(stream.Synchronize());
  }
  if (Locate(id).tier == tier) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(
      const Buffer memory,
      AllocateIn(PlaceIn(tier, /*pinned=*/true), context_, holding_, Bytes(id), purpose_));
  const Mover::Move out = {Locate(id), memory.data()};
  mover.Load(stream, {&out, 1});
  guests_[id] = {memory, tier};
  return stream.Synchronize();
}

Location BufferTable::Locate(ParamId id) const {
  const int64_t bytes = context_.layout.Owned(id) * SizeOf(Type(id));
  if (const Guest& guest = guests_[id]; guest.memory)
    return {guest.tier, bytes, guest.memory.data()};
  if (place_ == Place::kDisk)
    return {.tier = Tier::DISK, .bytes = bytes, .region = regions_[id].get()};
  const Elements own =
      extent_ == Extent::kWhole ? context_.layout.OwnPart(id, elements(id)) : elements(id);
  return {place_ == Place::kHost || place_ == Place::kPinned ? Tier::HOST : Tier::DEVICE, bytes,
          static_cast<char*>(own.data)};
}

BufferTable::Place PlaceIn(Tier tier, bool pinned) {
  using Place = BufferTable::Place;
  if (tier == Tier::HOST) return pinned ? Place::kPinned : Place::kHost;
  return tier == Tier::DISK ? Place::kDisk : Place::kDevice;
}

absl::StatusOr<Buffer> AllocateIn(BufferTable::Place place, const Context& context, Holding holding,
                                  int64_t bytes, std::string_view purpose) {
  using Place = BufferTable::Place;
  const auto allocate = [&](int64_t size, std::string_view name) {
    switch (place) {
      case Place::kShared:
        return context.group.shared_memory->Allocate(size, name);
      case Place::kSymmetric:
        return context.group.symmetric_memory->Allocate(size, name);
      case Place::kHost:
        return MapZeros(size, name);
      case Place::kPinned:
        return context.device.AllocatePinned(size, name);
      default:
        return context.device.Allocate(size, name);
    }
  };
  const bool on_host = place == Place::kHost || place == Place::kPinned;
  return context.ledger.Allocate(
      holding, bytes, purpose,
      {.allocate = allocate,
       .memory = on_host ? Memory::kHost : Memory::kDevice,
       .sharers = place == Place::kShared ? context.layout.world_size() : 1});
}

}  // namespace shardline
