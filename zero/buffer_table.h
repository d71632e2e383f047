#ifndef SHARDLINE_ZERO_BUFFER_TABLE_H_
#define SHARDLINE_ZERO_BUFFER_TABLE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "core/buffer.h"
#include "zero/context.h"
#include "zero/location.h"
#include "zero/param_id.h"

namespace shardline {

// A buffer for each parameter that needs one, cut from a few large allocations or a swap file.
class BufferTable {
 public:
  enum class Extent : uint8_t { kShard, kWhole };
  enum class Precision : uint8_t { kOfParam, kOfMoments, kFloat32 };
  // Where the group provides the memory, Ensure is collective. Shared buffers are the same on all
  // ranks.
  enum class Place : uint8_t { kDevice, kShared, kSymmetric, kHost, kPinned, kDisk };

  BufferTable(const Context& context, Holding holding, std::string purpose, Extent extent,
              Precision precision, Place place = Place::kDevice);

  // Gives a buffer to those of `ids` that have none, and zeroes it on the compute stream. Pinned
  // ones are left as they come.
  absl::Status Ensure(std::span<const ParamId> ids);

  // Frees all buffers, which must be the device's.
  void Clear();

  // For a table of shards outside the device. Takes the parameter's elements to `tier`, if it has
  // any. Their first place stays reserved. No stream may be using them.
  absl::Status Move(ParamId id, Tier tier);

  // This rank's elements, without padding. Empty for a parameter that has none.
  Location Locate(ParamId id) const;

  // Empty for a parameter that has none, and on disk.
  const Buffer& operator[](ParamId id) const { return buffers_[id]; }
  DType Type(ParamId id) const;
  Elements elements(ParamId id) const { return {buffers_[id].data(), Type(id)}; }

 private:
  struct Guest {
    Buffer memory;
    Tier tier = Tier::DEVICE;
  };

  absl::Status EnsureOnDisk(std::span<const ParamId> ids);
  Tiers::Way& way() const;
  int64_t Bytes(ParamId id) const;

  const Context& context_;
  const Holding holding_;
  const std::string purpose_;
  const Extent extent_;
  const Precision precision_;
  const Place place_;
  PerParam<Buffer> buffers_;
  PerParam<std::shared_ptr<SwapFile::Region>> regions_;
  PerParam<Guest> guests_;
};

// `pinned` is for what travels between the host and the device.
BufferTable::Place PlaceIn(Tier tier, bool pinned);

// Memory from `place`, which is not the disk, through the ledger. It is zeroed if it is shared or
// the host's.
absl::StatusOr<Buffer> AllocateIn(BufferTable::Place place, const Context& context, Holding holding,
                                  int64_t bytes, std::string_view purpose);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_BUFFER_TABLE_H_
