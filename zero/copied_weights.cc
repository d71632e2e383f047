#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/math.h"
#include "core/status_macros.h"
#include "zero/arena.h"
#include "zero/buffer_table.h"
#include "zero/prefetch_window.h"
#include "zero/sharded_weights.h"

namespace shardline {
namespace {

// A weight is ready only when its whole launch is, so launches stop growing here.
constexpr int64_t kGroupBytes = 16 * kMiB;

class CopiedWeights final : public ShardedWeights {
 public:
  explicit CopiedWeights(const Context& context)
      : context_(context),
        place_(context.group.symmetric_memory != nullptr ? BufferTable::Place::kSymmetric
                                                         : BufferTable::Place::kDevice),
        shards_(context, Holding::kWeightShards, "weights", BufferTable::Extent::kShard,
                BufferTable::Precision::kOfParam,
                offloaded() ? PlaceIn(context.layout.weight_tier(), /*pinned=*/true) : place_),
        largest_(Sizes::LargestBytes(context.layout)),
        arena_(context.sizes.arena_bytes(context.layout)),
        window_(context.layout, context.sizes.prefetch),
        copies_(context.layout.size()) {}

  absl::Status Allocate() {
    const int64_t bytes = context_.sizes.arena_bytes(context_.layout);
    if (bytes == 0) return absl::OkStatus();
    SHARDLINE_ASSIGN_OR_RETURN(memory_, AllocateIn(place_, context_, Holding::kGatheredWeights,
                                                   bytes, "gathered weights"));
    return shards_.Ensure(context_.layout.IdsWhere(&Param::sharded, true));
  }

  Location Shard(ParamId id) const override { return shards_.Locate(id); }
  void Expect(ParamId id, EventPtr updated) override { copies_[id].updated = std::move(updated); }

  absl::Status Gather(ParamId id, bool prefetch) override {
    ++copies_[id].holds;
    if (prefetch) DropUnneeded(window_.Use(id));
    if (!copies_[id].buffer) {
      if (!PlaceInArena(id)) {  // An operation that reads more weights at once than it holds.
        const absl::StatusOr<Buffer> extra =
            context_.ledger.Allocate(Holding::kCopies, context_.layout.WholeBytes(id),
                                     absl::StrCat("'", context_.layout[id].name, "'"));
        if (!extra.ok()) {
          --copies_[id].holds;
          return extra.status();
        }
        copies_[id].buffer = *extra;
      }
      Start({id});  // By itself, since the caller is about to wait for it.
    }
    std::vector<ParamId> ahead;
    for (auto next = window_.Next(); prefetch && next.has_value(); next = window_.Next()) {
      if (!copies_[*next].buffer) {
        if (!PlaceInArena(*next)) break;
        ahead.push_back(*next);
      }
      window_.Extend();
    }
    if (!ahead.empty()) Start(ahead);
    return absl::OkStatus();
  }

  Buffer Wait(ParamId id) override {
    context_.compute.Wait(copies_[id].ready);
    return copies_[id].buffer;
  }

  void Release(ParamId id) override {
    --copies_[id].holds;
    DropUnneeded({id});
  }

  void Follow(std::vector<ParamId> order) override {
    Rewind();
    window_.Follow(std::move(order));
  }

  void Rewind() override { DropUnneeded(window_.Rewind()); }

  void Invalidate(ParamId id) override {
    context_.compute.WaitFor(context_.gather);  // A prefetch may still be reading the shard.
    Drop(id);
  }

  int64_t peak_gathered_bytes() const override { return peak_bytes_; }

 private:
  struct Copy {
    Buffer buffer;
    std::optional<int64_t> arena_offset;
    EventPtr ready;
    EventPtr updated;  // Null unless the shard has yet to be awaited.
    int holds = 0;
  };

  bool offloaded() const { return context_.layout.weight_tier() != Tier::DEVICE; }

  // Where the gather stream will find this rank's shard on the device.
  char* Fetch(ParamId id, std::vector<Mover::Move>& moves) {
    if (const EventPtr updated = std::exchange(copies_[id].updated, nullptr)) {
      context_.gather.Wait(updated);
      context_.tiers.weights().mover->After(updated);
    }
    if (!offloaded()) return shards_[id].data();
    char* own =
        copies_[id].buffer.data() + context_.layout.owner() * context_.layout[id].shard_bytes();
    moves.push_back({shards_.Locate(id), own});
    return own;
  }

  // Small weights keep out of the largest one's room, since a bias is held while its weight comes.
  bool PlaceInArena(ParamId id) {
    const int64_t bytes = context_.layout.WholeBytes(id);
    const std::optional<int64_t> offset =
        arena_.Take(bytes, bytes <= Sizes::SmallBytes(largest_) ? largest_ : 0);
    copies_[id].arena_offset = offset;
    if (offset.has_value()) copies_[id].buffer = memory_.Slice(*offset, bytes);
    return offset.has_value();
  }

  // Gathers weights that have their buffers. Small ones share a launch, where that saves time.
  void Start(const std::vector<ParamId>& ids) {
    // The compute stream may still be reading what was in the buffers, or writing the shards.
    context_.gather.WaitFor(context_.compute);
    std::vector<Collective> calls;
    std::vector<Mover::Move> moves;
    int64_t bytes = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      const Param& param = context_.layout[ids[i]];
      const Buffer& buffer = copies_[ids[i]].buffer;
      calls.push_back({.kind = Collective::Kind::kAllGather,
                       .label = absl::StrCat("the gather of '", param.name, "'"),
                       .send = Fetch(ids[i], moves),
                       .receive = buffer.data(),
                       .bytes = param.shard_bytes()});
      bytes += buffer.size();
      if (i + 1 < ids.size() && context_.group.one_order && bytes < kGroupBytes) continue;

      const size_t first = i + 1 - calls.size();
      context_.tiers.weights().mover->Load(context_.gather, std::exchange(moves, {}));
      if (!context_.layout.alone()) context_.group.gather->LaunchTogether(context_.gather, calls);
      calls.clear();
      const EventPtr ready = context_.gather.Record();
      for (size_t j = first; j <= i; ++j) copies_[ids[j]].ready = ready;
      bytes_ += std::exchange(bytes, 0);
    }
    peak_bytes_ = std::max(peak_bytes_, bytes_);
  }

  void DropUnneeded(const std::vector<ParamId>& ids) {
    for (const ParamId id : ids) {
      if (copies_[id].holds == 0 && !window_.Wants(id)) Drop(id);
    }
  }

  // The gather may still be running. The next one into the same range is queued behind it.
  void Drop(ParamId id) {
    Copy& copy = copies_[id];
    if (!copy.buffer) return;
    if (!copy.arena_offset.has_value()) {
      context_.compute.Wait(copy.ready);
    } else {
      arena_.Return(*copy.arena_offset, copy.buffer.size());
      if (context_.options.poison_released()) {
        context_.gather.WaitFor(context_.compute);
        context_.kernels.Fill(context_.gather, copy.buffer.data(), 0xFF, copy.buffer.size());
      }
    }
    bytes_ -= copy.buffer.size();
    copy.buffer = {};
  }

  const Context& context_;
  const BufferTable::Place place_;
  BufferTable shards_;
  const int64_t largest_;
  Arena arena_;
  Buffer memory_;
  PrefetchWindow window_;
  PerParam<Copy> copies_;
  int64_t bytes_ = 0;
  int64_t peak_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ShardedWeights>> MakeCopiedWeights(const Context& context) {
  auto weights = std::make_unique<CopiedWeights>(context);
  SHARDLINE_RETURN_IF_ERROR(weights->Allocate());
  return weights;
}

}  // namespace shardline
