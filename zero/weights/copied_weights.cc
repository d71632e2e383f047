#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "zero/layout/arena_size.h"
#include "zero/memory/arena.h"
#include "zero/planner/prefetch_window.h"
#include "zero/state/buffer_table.h"
#include "zero/weights/gather_launcher.h"
#include "zero/weights/sharded_weights.h"

namespace shardline {
namespace {

// A gathered weight lies in its own buffer if the plan keeps it, or else in a range of the arena,
// or in an extra buffer if the arena is full. The streams share those as follows:
// 1. Before a gather, the gather stream waits for the compute stream, which may still be reading
//    the buffer's last weight or writing the shard.
// 2. If the host is still updating the shard, the gather stream and the mover wait for that update.
// 3. The gather stream loads an offloaded shard into its place in the buffer, runs the all-gather,
//    and records `ready`.
// 4. The compute stream waits for `ready` only in Wait, so a prefetch overlaps the computation.
// 5. A range goes back to the arena at once, with no wait: step 1 orders its next gather after its
//    readers, and the gather stream after an unfinished gather. An extra buffer is freed instead,
//    so the compute stream first waits for its gather.
class CopiedWeights final : public ShardedWeights {
 public:
  explicit CopiedWeights(const Context& context)
      : context_(context),
        kind_(context.group.symmetric_memory != nullptr ? BufferTable::MemoryKind::kSymmetric
                                                        : BufferTable::MemoryKind::kDevice),
        shards_(context, MemoryCategory::kWeightShards, "weights", BufferTable::Extent::kShard,
                BufferTable::Precision::kOfParam,
                offloaded() ? MemoryKindOf(context.layout.weight_tier(), /*pinned=*/true) : kind_),
        kept_(context.layout.size()),
        window_(context.layout),
        launcher_(context),
        copies_(context.layout.size()) {}

  absl::Status Allocate() {
    SHARDLINE_RETURN_IF_ERROR(launcher_.Allocate());
    return shards_.Ensure(context_.layout.IdsWhere(&Param::sharded, true));
  }

  void FreeUnneeded(const Placement& placement) override {
    Rewind();
    context_.compute.WaitFor(context_.gather);
    for (const ParamId id : kept_.Ids()) {
      if (placement.kept.Has(id)) continue;
      Drop(id);
      context_.compute.WaitFor(context_.gather);
      copies_[id].own = {};
    }
    kept_ = placement.kept;
    prefetch_ = placement.prefetch;
    window_.SetOrder(order_, prefetch_, kept_);
    if (Needed().bytes != memory_.size()) memory_ = {};
  }

  absl::Status AllocateNeeded(const Placement& placement) override {
    for (const ParamId id : placement.kept.Ids()) {
      if (copies_[id].own) continue;
      SHARDLINE_ASSIGN_OR_RETURN(copies_[id].own,
                                 AllocateWhole(id, MemoryCategory::kGatheredWeights));
    }
    const ArenaSize size = Needed();
    if (!memory_ && size.bytes > 0) {
      SHARDLINE_ASSIGN_OR_RETURN(
          memory_, AllocateIn(kind_, context_, MemoryCategory::kGatheredWeights, size.bytes,
                              "gathered weights"));
    }
    arena_ = Arena(size.bytes);
    largest_ = size.largest;
    small_ = size.small();
    return absl::OkStatus();
  }

  absl::Status Move(ParamId id, Tier tier) override { return shards_.Move(id, tier); }

  Location Shard(ParamId id) const override { return shards_.Locate(id); }
  void SetUpdateEvent(ParamId id, EventPtr updated) override {
    copies_[id].updated = std::move(updated);
  }

  absl::Status Gather(ParamId id, bool prefetch) override {
    ++copies_[id].holds;
    if (prefetch) DropUnneeded(window_.Use(id));
    if (!copies_[id].buffer) {
      if (!ReserveBuffer(id)) {
        // An operation reads more weights at once than the arena holds.
        const absl::StatusOr<Buffer> extra = AllocateWhole(id, MemoryCategory::kCopies);
        if (!extra.ok()) {
          --copies_[id].holds;
          return extra.status();
        }
        copies_[id].buffer = *extra;
      }
      Start({&id, 1});  // By itself, since the caller is about to wait for it.
    }
    if (prefetch) Prefetch();
    return absl::OkStatus();
  }

  void Prefetch() override {
    std::vector<ParamId> ahead;
    for (auto next = window_.Next(); next.has_value(); next = window_.Next()) {
      if (!copies_[*next].buffer) {
        if (!ReserveBuffer(*next)) break;
        ahead.push_back(*next);
      }
      window_.Extend();
    }
    if (!ahead.empty()) Start(ahead);
  }

  Buffer Destination(ParamId id) const override { return copies_[id].buffer; }
  void Wait(ParamId id) override { context_.compute.Wait(copies_[id].ready); }

  void Release(ParamId id) override {
    --copies_[id].holds;
    DropUnneeded({id});
  }

  void SetOrder(std::vector<ParamId> order) override {
    Rewind();
    order_ = std::move(order);
    window_.SetOrder(order_, prefetch_, kept_);
  }

  void Rewind() override { DropUnneeded(window_.Rewind()); }

  void Invalidate(std::span<const ParamId> ids) override {
    context_.compute.WaitFor(context_.gather);  // A prefetch may still be reading a shard.
    for (const ParamId id : ids) Drop(id);
  }

  int64_t peak_gathered_bytes() const override { return peak_bytes_; }

 private:
  struct Copy {
    Buffer buffer;
    Buffer own;  // Of a weight that is kept.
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

  ArenaSize Needed() const {
    if (kind_ != BufferTable::MemoryKind::kSymmetric) return {context_.layout, prefetch_, kept_};
    return {context_.layout, context_.sizes.prefetch, ParamSet(context_.layout.size())};
  }

  absl::StatusOr<Buffer> AllocateWhole(ParamId id, MemoryCategory category) const {
    return context_.ledger.Allocate(category, context_.layout.WholeBytes(id),
                                    absl::StrCat("'", context_.layout[id].name, "'"));
  }

  bool ReserveBuffer(ParamId id) {
    Copy& copy = copies_[id];
    const int64_t bytes = context_.layout.WholeBytes(id);
    copy.buffer = copy.own;
    copy.arena_offset =
        copy.own || !memory_ ? std::nullopt : arena_.Take(bytes, bytes <= small_ ? largest_ : 0);
    if (copy.arena_offset.has_value()) copy.buffer = memory_.Slice(*copy.arena_offset, bytes);
    return static_cast<bool>(copy.buffer);
  }

  // Gathers weights that have their buffers: steps 1 to 3.
  void Start(std::span<const ParamId> ids) {
    context_.gather.WaitFor(context_.compute);
    while (!ids.empty()) {
      const std::span<const ParamId> group = ids.first(launcher_.CountTogether(ids));
      ids = ids.subspan(group.size());
      std::vector<GatherLauncher::Part> parts;
      std::vector<Mover::Move> moves;
      for (const ParamId id : group) {
        parts.push_back({id, Fetch(id, moves), copies_[id].buffer.data()});
        bytes_ += copies_[id].buffer.size();
      }
      context_.tiers.weights().mover->Load(context_.gather, moves);
      launcher_.Launch(parts);
      const EventPtr ready = context_.gather.Record();
      for (const ParamId id : group) copies_[id].ready = ready;
    }
    peak_bytes_ = std::max(peak_bytes_, bytes_);
  }

  void DropUnneeded(const std::vector<ParamId>& ids) {
    for (const ParamId id : ids) {
      if (copies_[id].holds == 0 && !window_.Contains(id) && !copies_[id].own) Drop(id);
    }
  }

  // Gives up the gathered copy, whose gather may still be running: step 5.
  void Drop(ParamId id) {
    Copy& copy = copies_[id];
    if (!copy.buffer) return;
    if (!copy.arena_offset.has_value() && !copy.own) {
      context_.compute.Wait(copy.ready);
    } else {
      if (copy.arena_offset.has_value()) arena_.Return(*copy.arena_offset, copy.buffer.size());
      if (context_.options.poison_released()) {
        context_.gather.WaitFor(context_.compute);
        context_.kernels.Fill(context_.gather, copy.buffer.data(), 0xFF, copy.buffer.size());
      }
    }
    bytes_ -= copy.buffer.size();
    copy.buffer = {};
  }

  const Context& context_;
  const BufferTable::MemoryKind kind_;
  BufferTable shards_;
  Arena arena_{0};
  Buffer memory_;
  int64_t largest_ = 0;
  int64_t small_ = 0;
  int64_t prefetch_ = 0;
  ParamSet kept_;
  std::vector<ParamId> order_;
  PrefetchWindow window_;
  GatherLauncher launcher_;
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
