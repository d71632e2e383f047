#include <utility>

#include "core/base/status_macros.h"
#include "zero/state/buffer_table.h"
#include "zero/weights/sharded_weights.h"

namespace shardline {
namespace {

class SharedWeights final : public ShardedWeights {
 public:
  explicit SharedWeights(const Context& context)
      : context_(context),
        weights_(context, MemoryCategory::kWeightShards, "weights", BufferTable::Extent::kWhole,
                 BufferTable::Precision::kOfParam,
                 context.layout.shares_weights() ? BufferTable::MemoryKind::kShared
                                                 : BufferTable::MemoryKind::kDevice),
        updated_(context.layout.size()) {}

  absl::Status Allocate() {
    return weights_.Ensure(context_.layout.IdsWhere(&Param::sharded, true));
  }

  Location Shard(ParamId id) const override { return weights_.Locate(id); }
  void SetUpdateEvent(ParamId id, EventPtr updated) override { updated_[id] = std::move(updated); }

  Buffer Destination(ParamId id, Purpose /*purpose*/) const override { return weights_[id]; }
  void Wait(ParamId id, Purpose /*purpose*/) override {
    if (updated_[id] != nullptr) context_.compute.Wait(std::exchange(updated_[id], nullptr));
  }

  absl::StatusOr<Buffer> HoldUnit(ParamId member) override {
    SHARDLINE_RETURN_IF_ERROR(Unpark());
    for (const ParamId id : context_.layout.units()[context_.layout[member].unit].params) {
      Wait(id, Purpose::kCompute);
    }
    return weights_[member];
  }

  // Only a lone rank on a GPU parks them. They are read where they rest, so any use ends that.
  absl::Status Park(bool pinned) override { return weights_.Park(pinned); }
  absl::Status Unpark() override { return weights_.Unpark(); }
  absl::Status Gather(ParamId /*id*/, Purpose /*purpose*/) override { return Unpark(); }

  // Every weight is always in place.
  void Release(ParamId /*id*/, Purpose /*purpose*/) override {}
  void ReleaseUnit(int /*unit*/) override {}
  GatherScheduler* scheduler() override { return nullptr; }
  absl::Status KeepWithin(int64_t /*bytes*/) override { return absl::OkStatus(); }
  void EndKeeping() override {}
  void Overwrite(ParamId /*id*/, const Buffer& /*whole*/) override {}
  void Invalidate(std::span<const ParamId> /*ids*/) override {}
  void FreeUnneeded(const Placement& /*placement*/) override {}
  absl::Status AllocateNeeded(const Placement& /*placement*/) override { return absl::OkStatus(); }
  absl::Status Move(ParamId /*id*/, Tier /*tier*/) override { return absl::OkStatus(); }
  int64_t peak_gathered_bytes() const override { return 0; }

 private:
  const Context& context_;
  BufferTable weights_;
  PerParam<EventPtr> updated_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ShardedWeights>> MakeSharedWeights(const Context& context) {
  auto weights = std::make_unique<SharedWeights>(context);
  SHARDLINE_RETURN_IF_ERROR(weights->Allocate());
  return weights;
}

}  // namespace shardline
