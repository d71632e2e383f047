#include "zero/gradients/reduce_strategy.h"

#include <utility>

#include "core/base/status_macros.h"
#include "zero/state/buffer_table.h"

namespace shardline {
namespace {

using Kind = Collective::Kind;

// The buckets of all ranks lie in shared memory, and owners read their rows where they are. So a
// round has two barriers, both on the reduce stream:
// 1. Start waits until every rank has packed its bucket. Otherwise an owner could sum stale rows.
// 2. Finish waits until every owner has summed. Otherwise a fast rank could pack its bucket again
//    while a slow one is still reading it.
class SharedStrategy final : public ReduceStrategy {
 public:
  SharedStrategy(const Context& context, Buffer memory)
      : context_(context), memory_(std::move(memory)) {}

  Buffer bucket(int index) const override { return BucketOf(context_.layout.rank(), index); }
  bool sums_in_transit() const override { return false; }
  bool takes_loose_rows() const override { return false; }

  Rows Start(int index, std::vector<Piece> /*loose*/, DType dtype, int64_t width,
             const std::string& label) override {
    // A barrier has no size that the ranks could compare, so the label says it.
    Barrier(label + (dtype == DType::kFloat32 ? " in 32 bits" : " in 16 bits"));
    return {Elements{BucketOf(0, index).data(), dtype} + context_.layout.owner() * width,
            kBuckets * context_.bucket_bytes() / SizeOf(dtype), context_.layout.world_size()};
  }

  void Finish(const std::string& label) override { Barrier(label); }

 private:
  Buffer BucketOf(int64_t rank, int index) const {
    const int64_t bytes = context_.bucket_bytes();
    return memory_.Slice((rank * kBuckets + index) * bytes, bytes);
  }

  void Barrier(const std::string& label) const {
    context_.group.reduce->Launch(context_.reduce, {.label = label});
  }

  const Context& context_;
  const Buffer memory_;
};

// One collective of `kind` moves the bucket. The memory after the two buckets receives.
class CopiedStrategy final : public ReduceStrategy {
 public:
  CopiedStrategy(const Context& context, Kind kind, Buffer memory)
      : context_(context), kind_(kind), memory_(std::move(memory)) {}

  Buffer bucket(int index) const override {
    return memory_.Slice(index * context_.bucket_bytes(), context_.bucket_bytes());
  }

  bool sums_in_transit() const override {
    return kind_ == Kind::kAllReduce || kind_ == Kind::kReduceScatter;
  }

  bool takes_loose_rows() const override {
    return context_.device.is_host() && kind_ == Kind::kAllToAll;
  }

  Rows Start(int index, std::vector<Piece> loose, DType dtype, int64_t width,
             const std::string& label) override {
    const bool average = sums_in_transit() && context_.predivide_factor() == 1;
    char* received = bucket(kind_ == Kind::kAllReduce ? index : kBuckets).data();
    context_.group.reduce->Launch(context_.reduce,
                                  {.kind = kind_,
                                   .label = label,
                                   .send = bucket(index).data(),
                                   .receive = received,
                                   .bytes = width * SizeOf(dtype),
                                   .op = average ? ReduceOp::kAverage : ReduceOp::kSum,
                                   .sends = std::move(loose)});
    return {
        {received, dtype}, width, sums_in_transit() ? 1 : context_.layout.world_size(), average};
  }

  // No other rank reads this rank's bucket once the collective has ended here.
  void Finish(const std::string& /*label*/) override {}

 private:
  const Context& context_;
  const Kind kind_;
  const Buffer memory_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ReduceStrategy>> MakeReduceStrategy(const Context& context) {
  const Layout& layout = context.layout;
  const bool ordered = context.options.reduction() == EngineOptions::ORDERED;
  const int64_t bytes = ReduceStrategy::kBuckets * context.bucket_bytes();
  if (ordered && context.options.share_memory()) {
    SHARDLINE_ASSIGN_OR_RETURN(Buffer memory, AllocateIn(BufferTable::MemoryKind::kShared, context,
                                                         MemoryCategory::kBuckets,
                                                         layout.world_size() * bytes, "buckets"));
    return std::make_unique<SharedStrategy>(context, std::move(memory));
  }
  Kind kind = ordered ? Kind::kAllToAll : Kind::kReduceScatter;
  // Where every rank owns everything, an exchange sends each bucket to each rank.
  if (layout.owners() < layout.world_size()) {
    kind = layout.reproducible() ? Kind::kAllGather : Kind::kAllReduce;
  }
  SHARDLINE_ASSIGN_OR_RETURN(
      Buffer memory, context.ledger.Allocate(
                         MemoryCategory::kBuckets,
                         bytes + layout.received_buckets() * context.bucket_bytes(), "buckets"));
  return std::make_unique<CopiedStrategy>(context, kind, std::move(memory));
}

}  // namespace shardline
