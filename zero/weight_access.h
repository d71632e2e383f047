#ifndef SHARDLINE_ZERO_WEIGHT_ACCESS_H_
#define SHARDLINE_ZERO_WEIGHT_ACCESS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "zero/engine_group.h"
#include "zero/engine_parts.h"

namespace shardline {

// The facet of an Engine that reads and writes whole weights, in their own dtypes.
//
// A weight is held from Gather or Acquire until the matching Release, and holds may nest. Reading a
// sharded weight is collective, unless shards are in shared memory or the weight has an open write.
// Within a pass it brings in the weight's whole unit, and outside one only the weight.
// A weight that is not sharded needs no other rank, and its buffer never moves and may be written.
//
// A weight that travels as codes is read with its decoded values within a pass or a HoldUnit, and
// with its exact ones elsewhere, unless the caller of AcquireFor chooses. Writes always start from
// the exact values. Reading those is collective even while the weight's unit is held.
class WeightAccess {
 public:
  WeightAccess(EngineParts& parts, EngineGroup& group)
      : parts_(parts),
        group_(group),
        holds_(parts.layout.size()),
        unit_holds_(parts.layout.units().size()) {}

  // Collective. Gives the weight the value of rank 0's `whole`, which also overwrites the other
  // ranks' buffers. CommitWrites must follow the last one.
  absl::Status SetInitialValue(ParamId id, const Buffer& whole);

  // Gather and then Wait. A failure leaves no hold behind.
  absl::StatusOr<Buffer> Acquire(ParamId id);
  // The same for the decoded values if it is `computing`, and else for the exact ones.
  absl::StatusOr<Buffer> AcquireFor(ParamId id, bool computing);
  // Holds the weight, and starts its gather and those of the weights that are expected next.
  absl::Status Gather(ParamId id);
  // Orders the compute stream after the gather of a held weight, and returns the weight. A sharded
  // one must not be written.
  absl::StatusOr<Buffer> Wait(ParamId id);
  // Returns the buffer that Wait will, without ordering anything.
  absl::StatusOr<Buffer> Destination(ParamId id);
  // Ends its latest hold. Work that the compute stream already has may still read the weight.
  absl::Status Release(ParamId id);

  // Gathers the unit of a sharded weight, waits for it, and holds it until the matching
  // ReleaseUnit. Meanwhile its weights can be read and written with no other rank. Returns the
  // address of `member` in it, or 0 while any weight is read from a private copy.
  absl::StatusOr<int64_t> HoldUnit(ParamId member);
  absl::Status ReleaseUnit(ParamId member);

  // Fails with the name of the first of `ids` that is held, by itself or with its unit.
  absl::Status CheckReleased(std::span<const ParamId> ids) const;

  // Says that these uses come next. It guides the prefetch until a pass has shown the real order.
  absl::Status Expect(const std::vector<ParamId>& ids);

  // These go around a pass that does not train, in which ranks may use any weights. Its end is
  // collective where Gather is: the rank takes part in the gathers that the others still need.
  absl::Status BeginCall(bool backward);
  absl::Status EndCall();
  // Collective where Gather is. Takes part in other ranks' reads and passes until all have come
  // here.
  absl::Status Join();

  // Collective where Gather is, with no unit held. Gathers as many units as fit in the least
  // `bytes` of any rank and in the budget, and keeps them until EndKeeping, when none may be held
  // either.
  absl::Status KeepWithin(int64_t bytes);
  absl::Status EndKeeping();

  // Collective where Gather is. Opens a write: returns the weight in a buffer that may be written,
  // and that all reads use until the matching EndWrite. Writes may nest. It must not be held.
  absl::StatusOr<Buffer> BeginWrite(ParamId id);
  // Closes a write of a weight that is not held. With `written`, this rank's part of the buffer
  // becomes its shard. So all ranks must write the same, and the next commit checks that all wrote.
  absl::Status EndWrite(ParamId id, bool written);
  // Collective. Stores the writes that still wait in private copies, and frees those, as each step
  // does. It does nothing while a write is open. weights/weights.h has the protocol.
  absl::Status CommitWrites();

 private:
  absl::Status CheckHeld(ParamId id, bool held) const;
  absl::Status CheckSharded(ParamId id) const;
  bool IsComputing(ParamId id) const;
  absl::Status Hold(ParamId id, bool computing);
  Buffer WithoutPadding(ParamId id, const Buffer& whole) const;

  EngineParts& parts_;
  EngineGroup& group_;
  PerParam<std::vector<Purpose>> holds_;
  std::vector<int> unit_holds_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHT_ACCESS_H_
