#ifndef SHARDLINE_ZERO_WEIGHTS_GATHERED_UNITS_H_
#define SHARDLINE_ZERO_WEIGHTS_GATHERED_UNITS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "zero/layout/gather_slots.h"
#include "zero/state/context.h"
#include "zero/weights/gather_launcher.h"

namespace shardline {

// What one launch gathers: a unit, by its index in the layout, or a single weight. A weight that
// travels as codes has a second item of its own, which alone has its exact values.
using Item = int;

// The whole weights that this rank has at the moment, and the memory that they lie in.
//
// A unit that is *kept* has a buffer of its own, and stays from its gather until it is invalidated.
// That is the same on all ranks. Any other item takes a slot, or an extra buffer if all slots are
// held, and which of those a rank has is its own affair.
//
// A slot is reused with no wait, because each launch follows the compute stream's reads and the
// earlier gathers. An extra buffer is freed instead, so the compute stream first waits for its
// gather.
class GatheredUnits {
 public:
  GatheredUnits(const Context& context, GatherLauncher& launcher);

  // The item for reading only this weight.
  Item SingleOf(ParamId id) const;
  // The item for the exact values of a weight that travels as codes.
  Item ExactOf(ParamId id) const { return units() + params() + static_cast<int>(id); }
  bool IsExact(Item item) const { return item >= units() + params(); }
  std::span<const ParamId> ParamsOf(Item item) const;

  // As in ShardedWeights.
  void FreeUnneeded(const Placement& placement);
  absl::Status AllocateNeeded(const Placement& placement);
  // Frees all memory, until AllocateNeeded. Each gather meanwhile takes an extra buffer.
  void FreeAll();
  // Keeps further units, as many as fit in `bytes`, until EndKeeping. Those must then be idle.
  absl::Status KeepWithin(int64_t bytes);
  void EndKeeping();

  // Collective. Starts the item's gather. If this rank has the item already, it only takes part.
  absl::Status Launch(Item item);
  // If no slot is free, drops the oldest item that is idle, that is neither held nor kept.
  void MakeRoomFor(Item item);

  bool Has(Item item) const { return static_cast<bool>(copies_[item].buffer); }
  bool IsHeld(Item item) const { return copies_[item].holds > 0; }
  bool IsKept(Item item) const { return static_cast<bool>(copies_[item].own); }
  // Whether every unit is kept and gathered.
  bool HasAll() const;
  int64_t ahead() const { return slots_.ahead; }

  // These need an item that it has. Wait orders the compute stream after the gather.
  void Hold(Item item) { ++copies_[item].holds; }
  void Release(Item item) { --copies_[item].holds; }
  void Wait(Item item);
  Buffer Find(Item item, ParamId id) const;

  // Drops the idle items, but for those that are `wanted`.
  void DropIdle(absl::FunctionRef<bool(Item)> wanted = [](Item) { return false; });
  // Drops all copies of the weights, which must not be held.
  void Invalidate(std::span<const ParamId> ids);
  // Writes new values into all copies of a weight, as GatherLauncher::Overwrite does.
  void Overwrite(ParamId id, const Buffer& whole);

  int64_t peak_bytes() const { return peak_bytes_; }

 private:
  struct Copy {
    Buffer buffer;
    Buffer own;     // Of a unit that is kept.
    int slot = -1;  // If it lies in one.
    EventPtr ready;
    int holds = 0;
  };

  int units() const { return static_cast<int>(context_.layout.units().size()); }
  int params() const { return static_cast<int>(context_.layout.size()); }
  int64_t BytesOf(Item item) const;
  absl::StatusOr<Buffer> AllocateFor(Item item, MemoryCategory category) const;
  absl::StatusOr<Copy> Reserve(Item item);
  void Free(Copy& copy);
  void Drop(Item item);

  const Context& context_;
  GatherLauncher& launcher_;
  GatherSlots slots_;
  Buffer memory_;
  std::vector<int> free_slots_;
  std::vector<Copy> copies_;
  std::vector<Item> passing_;  // Those that it has and does not keep, the oldest first.
  std::vector<Item> kept_for_now_;
  int64_t bytes_ = 0;
  int64_t peak_bytes_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_GATHERED_UNITS_H_
