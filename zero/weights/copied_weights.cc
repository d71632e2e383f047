#include <algorithm>
#include <utility>
#include <vector>

#include "comm/collective/exchange.h"
#include "core/base/status_macros.h"
#include "zero/state/buffer_table.h"
#include "zero/weights/gather_launcher.h"
#include "zero/weights/gather_scheduler.h"
#include "zero/weights/gathered_units.h"
#include "zero/weights/sharded_weights.h"

namespace shardline {
namespace {

BufferTable::MemoryKind MemoryOfShards(const Context& context) {
  const Tier tier = context.layout.weight_tier();
  if (tier != Tier::DEVICE) return MemoryKindOf(tier, /*pinned=*/true);
  return context.options.symmetric_memory() ? BufferTable::MemoryKind::kSymmetric
                                            : BufferTable::MemoryKind::kDevice;
}

// The scheduler says what is gathered when, GatheredUnits where to, and the launcher how.
class CopiedWeights final : public ShardedWeights {
 public:
  explicit CopiedWeights(const Context& context)
      : context_(context),
        shards_(context, MemoryCategory::kWeightShards, "weights", BufferTable::Extent::kShard,
                BufferTable::Precision::kOfParam, MemoryOfShards(context)),
        launcher_(context, shards_),
        gathered_(context, launcher_),
        scheduler_(context, gathered_),
        reads_(context.layout.size()) {}

  absl::Status Allocate() {
    SHARDLINE_RETURN_IF_ERROR(launcher_.Allocate());
    return shards_.Ensure(context_.layout.IdsWhere(&Param::sharded, true));
  }

  Location Shard(ParamId id) const override { return shards_.Locate(id); }
  void SetUpdateEvent(ParamId id, EventPtr updated) override {
    launcher_.SetUpdateEvent(id, std::move(updated));
  }

  absl::Status Gather(ParamId id, Purpose purpose) override {
    if (IsApart(id, purpose)) return Take(gathered_.ExactOf(id), purpose == Purpose::kWrite);
    Read& read = reads_[id];
    if (read.count == 0) {
      const bool in_pass = scheduler_.phase() != Phase::kOutside;
      read.item = in_pass ? context_.layout[id].unit : gathered_.SingleOf(id);
      SHARDLINE_RETURN_IF_ERROR(Take(read.item));
    }
    ++read.count;
    return absl::OkStatus();
  }

  Buffer Destination(ParamId id, Purpose purpose) const override {
    return gathered_.Find(HeldItem(id, purpose), id);
  }
  void Wait(ParamId id, Purpose purpose) override { gathered_.Wait(HeldItem(id, purpose)); }
  void Release(ParamId id, Purpose purpose) override {
    if (IsApart(id, purpose)) {
      gathered_.Release(gathered_.ExactOf(id));
      gathered_.DropIdle([&](Item other) { return other != gathered_.ExactOf(id); });
    } else if (--reads_[id].count == 0) {
      ReleaseUnit(reads_[id].item);
    }
  }

  absl::StatusOr<Buffer> HoldUnit(ParamId member) override {
    const int unit = context_.layout[member].unit;
    SHARDLINE_RETURN_IF_ERROR(Take(unit));
    gathered_.Wait(unit);
    return gathered_.Find(unit, member);
  }

  // Within a pass the unit stays until the next one is used, so that using it again is free.
  void ReleaseUnit(int unit) override {
    gathered_.Release(unit);
    if (scheduler_.phase() == Phase::kOutside) gathered_.DropIdle();
  }

  GatherScheduler* scheduler() override { return &scheduler_; }

  absl::Status KeepWithin(int64_t bytes) override {
    SHARDLINE_RETURN_IF_ERROR(scheduler_.End());
    SHARDLINE_ASSIGN_OR_RETURN(
        const std::vector<int64_t> all,
        Exchange<int64_t>(*context_.group.control, "the start of generating", {&bytes, 1}));
    // The other ranks are about to need this one's gathers.
    if (absl::Status status = gathered_.KeepWithin(std::ranges::min(all)); !status.ok()) {
      return context_.group.fail(status);
    }
    for (int unit = 0; unit < std::ssize(context_.layout.units()); ++unit) {
      if (!gathered_.IsKept(unit) || gathered_.Has(unit)) continue;
      SHARDLINE_RETURN_IF_ERROR(gathered_.Launch(unit));
    }
    return absl::OkStatus();
  }

  void EndKeeping() override { gathered_.EndKeeping(); }

  void Invalidate(std::span<const ParamId> ids) override {
    context_.compute.WaitFor(context_.gather);  // A prefetch may still be reading a shard.
    gathered_.Invalidate(ids);
    launcher_.secondary().Invalidate(ids);
  }

  void Overwrite(ParamId id, const Buffer& whole) override {
    context_.compute.WaitFor(context_.gather);
    gathered_.Overwrite(id, whole);
  }

  void FreeUnneeded(const Placement& placement) override {
    scheduler_.Abandon();
    gathered_.FreeUnneeded(placement);
  }
  absl::Status AllocateNeeded(const Placement& placement) override {
    SHARDLINE_RETURN_IF_ERROR(launcher_.secondary().Allocate());
    return gathered_.AllocateNeeded(placement);
  }
  absl::Status Move(ParamId id, Tier tier) override { return shards_.Move(id, tier); }

  absl::Status Park(bool pinned) override {
    SHARDLINE_RETURN_IF_ERROR(shards_.Park(pinned));
    scheduler_.Abandon();
    gathered_.FreeAll();
    launcher_.secondary().Free();
    return absl::OkStatus();
  }

  absl::Status Unpark() override {
    if (shards_.has_parked()) context_.compute.WaitFor(context_.gather);
    return shards_.Unpark();
  }

  int64_t peak_gathered_bytes() const override { return gathered_.peak_bytes(); }

 private:
  // The holds on one weight, which together hold one item.
  struct Read {
    Item item = 0;
    int count = 0;
  };

  // Whether the read cannot use what the passes gather.
  bool IsApart(ParamId id, Purpose purpose) const {
    return purpose != Purpose::kCompute && IsCoded(context_.layout[id].gather_dtype);
  }
  Item HeldItem(ParamId id, Purpose purpose) const {
    return IsApart(id, purpose) ? gathered_.ExactOf(id) : reads_[id].item;
  }

  absl::Status Take(Item item, bool by_all = false) {
    SHARDLINE_RETURN_IF_ERROR(scheduler_.Use(item, by_all));
    gathered_.Hold(item);
    return absl::OkStatus();
  }

  const Context& context_;
  BufferTable shards_;
  GatherLauncher launcher_;
  GatheredUnits gathered_;
  GatherScheduler scheduler_;
  PerParam<Read> reads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ShardedWeights>> MakeCopiedWeights(const Context& context) {
  auto weights = std::make_unique<CopiedWeights>(context);
  SHARDLINE_RETURN_IF_ERROR(weights->Allocate());
  return weights;
}

}  // namespace shardline
