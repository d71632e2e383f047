#ifndef SHARDLINE_ZERO_STATE_BUFFER_TABLE_H_
#define SHARDLINE_ZERO_STATE_BUFFER_TABLE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "core/device/buffer.h"
#include "zero/layout/param_id.h"
#include "zero/state/context.h"
#include "zero/tiers/location.h"

namespace shardline {

// A buffer for each parameter that needs one, cut from a few large allocations or a swap file.
class BufferTable {
 public:
  enum class Extent : uint8_t { kShard, kWhole };
  enum class Precision : uint8_t {
    kOfParam,
    kOfGradient,
    kOfFirstMoment,
    kOfSecondMoment,
    kFloat32
  };
  // Where the group provides the memory, Ensure is collective. Shared buffers are the same on all
  // ranks of a shard group.
  enum class MemoryKind : uint8_t { kDevice, kShared, kSymmetric, kHost, kPinned, kDisk };

  BufferTable(const Context& context, MemoryCategory category, std::string purpose, Extent extent,
              Precision precision, MemoryKind kind = MemoryKind::kDevice);

  // Gives a buffer to those of `ids` that have none, and zeroes it on the compute stream. Pinned
  // ones are left as they come.
  absl::Status Ensure(std::span<const ParamId> ids);

  // Frees all buffers, which must be the device's.
  void Clear();

  // For a table of shards outside the device. Takes the parameter's elements to `tier`, if it has
  // any. Their first kind stays reserved. No stream may be using them.
  absl::Status Move(ParamId id, Tier tier);

  // Frees the device's memory, and keeps this rank's elements on the host meanwhile, where Locate
  // finds them. Those for which `has_values` is false are dropped, and come back as zeros. Both
  // calls wait for their copies, and no other stream may be using the table. After an error
  // nothing is lost, and the call can be made again.
  absl::Status Park(
      bool pinned, absl::FunctionRef<bool(ParamId)> has_values = [](ParamId) { return true; });
  absl::Status Unpark();
  bool has_parked() const { return has_parked_; }

  // This rank's elements, without padding but for that of a coded block. Empty for a parameter that
  // has none.
  Location Locate(ParamId id) const;

  // Empty for a parameter that has none, and on disk.
  const Buffer& operator[](ParamId id) const { return buffers_[id]; }
  DType Type(ParamId id) const;
  Elements elements(ParamId id) const { return {buffers_[id].data(), Type(id)}; }

 private:
  struct RelocatedShard {
    Buffer memory;
    Tier tier = Tier::DEVICE;
  };

  struct ParkedShard {
    Buffer memory;  // Empty if it had no values.
    bool parked = false;
  };

  bool on_device() const { return kind_ == MemoryKind::kDevice || kind_ == MemoryKind::kSymmetric; }
  absl::Status Allocate(std::span<const ParamId> ids);
  absl::Status AllocateFor(int domain, std::span<const ParamId> ids);
  absl::Status EnsureOnDisk(std::span<const ParamId> ids);
  Tiers::TierPath& path() const;
  int64_t Bytes(ParamId id) const;

  const Context& context_;
  const MemoryCategory category_;
  const std::string purpose_;
  const Extent extent_;
  const Precision precision_;
  const MemoryKind kind_;
  PerParam<Buffer> buffers_;
  PerParam<std::shared_ptr<SwapFile::Region>> regions_;
  PerParam<RelocatedShard> relocated_;
  PerParam<ParkedShard> parked_;
  bool has_parked_ = false;
};

// `pinned` is for what travels between the host and the device.
BufferTable::MemoryKind MemoryKindOf(Tier tier, bool pinned);

// Memory from `kind`, which is not the disk, through the ledger. It is zeroed if it is shared or
// the host's. Forked children get it only if it is shared, or holds weights on a CPU. Shared memory
// is that of the shard group in `domain`.
absl::StatusOr<Buffer> AllocateIn(BufferTable::MemoryKind kind, const Context& context,
                                  MemoryCategory category, int64_t bytes, std::string_view purpose,
                                  int domain = 0);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_STATE_BUFFER_TABLE_H_
