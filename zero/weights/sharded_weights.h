#ifndef SHARDLINE_ZERO_WEIGHTS_SHARDED_WEIGHTS_H_
#define SHARDLINE_ZERO_WEIGHTS_SHARDED_WEIGHTS_H_

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "core/device/buffer.h"
#include "zero/layout/param_id.h"
#include "zero/layout/placement.h"
#include "zero/state/context.h"
#include "zero/tiers/location.h"
#include "zero/weights/gather_scheduler.h"

namespace shardline {

// What a read is for. That matters only for a weight that travels as codes.
enum class Purpose : uint8_t {
  kCompute,  // It gets the decoded values.
  kCopy,     // It gets the exact ones, from a gather of their own.
  kWrite,    // The same, and every rank is going to make this read.
};

// Where sharded weights rest, and how a rank gets to read one whole.
class ShardedWeights {
 public:
  virtual ~ShardedWeights() = default;

  // This rank's shard.
  virtual Location Shard(ParamId id) const = 0;
  // Makes later gathers of the weight wait until `updated`.
  virtual void SetUpdateEvent(ParamId id, EventPtr updated) = 0;

  // Starts to bring the whole weight in, and holds it until the matching Release. Within a pass,
  // the rest of its unit comes along. The calls for one hold must have the same purpose.
  virtual absl::Status Gather(ParamId id, Purpose purpose) = 0;
  // Where a held weight is, for reading only, once Wait has ordered the compute stream after its
  // gather.
  virtual Buffer Destination(ParamId id, Purpose purpose) const = 0;
  virtual void Wait(ParamId id, Purpose purpose) = 0;
  // Work that is already queued on the compute stream may still read the weight.
  virtual void Release(ParamId id, Purpose purpose) = 0;

  // Gather and Wait for all of the unit that `member` is in, until the matching ReleaseUnit.
  // Returns where `member` is. It is for computing.
  virtual absl::StatusOr<Buffer> HoldUnit(ParamId member) = 0;
  virtual void ReleaseUnit(int unit) = 0;

  // Null where nothing is gathered.
  virtual GatherScheduler* scheduler() = 0;

  // As WeightAccess's methods of the same names.
  virtual absl::Status KeepWithin(int64_t bytes) = 0;
  virtual void EndKeeping() = 0;

  // Gives any gathered copy the values of a weight whose shard is about to take them.
  virtual void Overwrite(ParamId id, const Buffer& whole) = 0;
  // Drops any gathered copy of weights whose shards are about to change. None may be held.
  virtual void Invalidate(std::span<const ParamId> ids) = 0;

  // These need idle streams. FreeUnneeded frees the memory for gathers that `placement` does not
  // need, and AllocateNeeded must follow to take the rest. No weight may be held.
  virtual void FreeUnneeded(const Placement& placement) = 0;
  virtual absl::Status AllocateNeeded(const Placement& placement) = 0;
  // Takes an offloaded shard to `tier`.
  virtual absl::Status Move(ParamId id, Tier tier) = 0;

  // As BufferTable's methods, for the shards. Park also frees all memory for gathers, until
  // AllocateNeeded, and no weight may be held. Parked weights can still be read and written.
  virtual absl::Status Park(bool pinned) = 0;
  virtual absl::Status Unpark() = 0;

  // The most that gathered copies have taken at once.
  virtual int64_t peak_gathered_bytes() const = 0;
};

// Collective. The weights lie whole in memory that all ranks share, or in a lone rank's own. A
// gather copies nothing and needs no other rank, but a shard may be written only while no rank
// reads.
absl::StatusOr<std::unique_ptr<ShardedWeights>> MakeSharedWeights(const Context& context);

// Each rank keeps its shards to itself, in any tier, and gathers into memory of fixed size. Gathers
// are collective, as GatherScheduler describes.
absl::StatusOr<std::unique_ptr<ShardedWeights>> MakeCopiedWeights(const Context& context);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_SHARDED_WEIGHTS_H_
