#include "core/status_macros.h"
#include "zero/buffer_table.h"
#include "zero/sharded_weights.h"

namespace shardline {
namespace {

class SharedWeights final : public ShardedWeights {
 public:
  explicit SharedWeights(const Context& context)
      : layout_(context.layout),
        weights_(context, Holding::kWeightShards, "weights", BufferTable::Extent::kWhole,
                 BufferTable::Precision::kOfParam, BufferTable::Place::kShared) {}

  absl::Status Allocate() { return weights_.Ensure(layout_.IdsWhere(&Param::sharded, true)); }

  Elements Shard(ParamId id) const override { return layout_.OwnPart(id, weights_.elements(id)); }
  Buffer Wait(ParamId id) override { return weights_[id]; }

  // Every weight is always in place.
  absl::Status Gather(ParamId /*id*/, bool /*prefetch*/) override { return absl::OkStatus(); }
  void Release(ParamId /*id*/) override {}
  void Follow(std::vector<ParamId> /*order*/) override {}
  void Rewind() override {}
  void Invalidate(ParamId /*id*/) override {}
  int64_t peak_gathered_bytes() const override { return 0; }

 private:
  const Layout& layout_;
  BufferTable weights_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ShardedWeights>> MakeSharedWeights(const Context& context) {
  auto weights = std::make_unique<SharedWeights>(context);
  SHARDLINE_RETURN_IF_ERROR(weights->Allocate());
  return weights;
}

}  // namespace shardline
