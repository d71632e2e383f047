#include "zero/gradients/reduce_strategy.h"

#include <algorithm>
#include <utility>

#include "core/base/status_macros.h"
#include "zero/gradients/host_relay.h"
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
  SharedStrategy(const Context& context, int domain, Buffer memory)
      : context_(context),
        domain_(context.layout.domains()[domain]),
        group_(context.shard_group(domain)),
        bucket_bytes_(context.sizes.bucket_bytes(domain_)),
        memory_(std::move(memory)) {}

  Buffer bucket(int index) const override { return BucketOf(domain_.rank, index); }
  bool needs_fp32() const override { return false; }
  bool takes_loose_rows() const override { return false; }

  Rows Start(int index, std::vector<Piece> /*loose*/, DType dtype, const Round& round,
             const std::string& label, WriteEarlier /*write_earlier*/) override {
    // A barrier has no size that the ranks could compare, so the label says it.
    Barrier(label + (dtype == DType::kFloat32 ? " in 32 bits" : " in 16 bits"));
    return {Elements{BucketOf(0, index).data(), dtype} + domain_.owner * round.width,
            kBuckets * bucket_bytes_ / SizeOf(dtype), domain_.ranks};
  }

  void Finish(const std::string& label) override { Barrier(label); }

 private:
  Buffer BucketOf(int64_t rank, int index) const {
    return memory_.Slice((rank * kBuckets + index) * bucket_bytes_, bucket_bytes_);
  }

  void Barrier(const std::string& label) const {
    group_.reduce->Launch(context_.reduce, {.label = label});
  }

  const Context& context_;
  const Domain& domain_;
  const Subgroup& group_;
  const int64_t bucket_bytes_;
  const Buffer memory_;
};

// Collectives move the bucket. The memory after the two buckets receives.
//
// A library sums in the type that it sends, and would round after every rank. So it gets only
// fp32. Other rows are exchanged as they are, which moves no more bytes, and summed here in fp32.
class CopiedStrategy final : public ReduceStrategy {
 public:
  CopiedStrategy(const Context& context, int domain, Buffer memory)
      : context_(context),
        layout_(context.layout),
        domain_(layout_.domains()[domain]),
        group_(context.shard_group(domain)),
        ordered_(context.options.reduction() == EngineOptions::ORDERED),
        replicated_(domain_.owners < domain_.ranks),
        memory_(std::move(memory)) {}

  Buffer bucket(int index) const override {
    const int64_t bytes = context_.sizes.bucket_bytes(domain_);
    return memory_.Slice(index * bytes, bytes);
  }

  bool needs_fp32() const override { return replicated_ && ordered_ && !layout_.reproducible(); }

  bool takes_loose_rows() const override {
    return context_.device.is_host() && ordered_ && !replicated_;
  }

  Rows Start(int index, std::vector<Piece> loose, DType dtype, const Round& round,
             const std::string& label, WriteEarlier write_earlier) override {
    const int64_t width = round.width;
    const Elements packed = {bucket(index).data(), dtype};
    // A rank that has its experts to itself has nothing to exchange.
    if (domain_.ranks == 1 && layout_.world_size() > 1) {
      return {loose.empty() ? packed : Elements{loose.front().data(), dtype}, width, 1};
    }
    if (needs_fp32() || (!ordered_ && dtype == DType::kFloat32)) {
      return ReduceInTransit(packed, width, label);
    }
    const int64_t share = Sizes::Share(domain_, width);
    const Rows rows = Scatter(packed, std::move(loose), share, label);
    return replicated_ ? Replicate(rows, bucket(index).as<float>(), share, label, write_earlier)
                       : rows;
  }

  // No other rank reads this rank's bucket once the collective has ended here.
  void Finish(const std::string& /*label*/) override {}

 private:
  char* received() const { return bucket(kBuckets).data(); }
  void Launch(Collective call) const { group_.reduce->Launch(context_.reduce, std::move(call)); }

  // A sum, since NCCL's average cannot use the switches that reduce.
  Rows ReduceInTransit(Elements packed, int64_t width, const std::string& label) const {
    void* result = replicated_ ? packed.data : received();
    Launch({.kind = replicated_ ? Kind::kAllReduce : Kind::kReduceScatter,
            .label = label,
            .send = packed.data,
            .receive = result,
            .bytes = width * kFloatBytes});
    return {{result}, width, 1};
  }

  // Brings each rank the rows of its `share` of the elements.
  Rows Scatter(Elements packed, std::vector<Piece> loose, int64_t share,
               const std::string& label) const {
    if (!ordered_ && HasHostRelay(group_)) {
      return RelayThroughHosts(context_, group_, packed, received(), share, label, packed.dtype,
                               [](BucketRange range, Elements sums, Elements to) {
                                 return std::vector<ConvertJob>{{sums, to, range.size()}};
                               });
    }
    Launch({.kind = Kind::kAllToAll,
            .label = label,
            .send = packed.data,
            .receive = received(),
            .bytes = share * SizeOf(packed.dtype),
            .sends = std::move(loose)});
    return {{received(), packed.dtype}, share, domain_.ranks};
  }

  // At stage 0 each rank sums its share, and all gather the results. `sums` is the bucket, which
  // has been sent. Between hosts the results travel in the type of the rows, unless the bits must
  // be those of one process.
  Rows Replicate(const Rows& rows, float* sums, int64_t share, const std::string& label,
                 WriteEarlier write_earlier) const {
    const bool in_order = layout_.reproducible();
    const double divisor = in_order ? 1 : domain_.ranks;
    const int64_t own = domain_.rank * share;
    if (in_order) write_earlier(sums);
    context_.kernels.Sum(context_.reduce, {{.first_row = rows.first,
                                            .row_stride = rows.stride,
                                            .rows = rows.count,
                                            .to = {sums + own},
                                            .count = share,
                                            .scale = static_cast<float>(rows.divided_by / divisor),
                                            .add = in_order,
                                            .in_order = in_order}});
    Elements result = {sums};
    if (!in_order && group_.hosts.size() > 1) {
      result = {received(), rows.first.dtype};
      context_.kernels.Convert(context_.reduce, {{{sums + own}, result + own, share}});
    }
    Launch({.kind = Kind::kAllGather,
            .label = label,
            .send = (result + own).data,
            .receive = result.data,
            .bytes = share * SizeOf(result.dtype)});
    return {result, 0, 1, divisor, in_order};
  }

  const Context& context_;
  const Layout& layout_;
  const Domain& domain_;
  const Subgroup& group_;
  const bool ordered_;
  const bool replicated_;  // Every rank owns everything.
  const Buffer memory_;
};

// Rows travel as codes, and each value is encoded once at most. The memory is as above.
//
// Where hosts have several ranks, buckets are packed exactly, and a relay encodes its host's sum.
// Otherwise the packing encodes, all but the row that stays here.
class CodedStrategy final : public ReduceStrategy {
 public:
  CodedStrategy(const Context& context, int domain, const RoundCoder& coder, Buffer memory)
      : context_(context),
        domain_(context.layout.domains()[domain]),
        group_(context.shard_group(domain)),
        coder_(coder),
        bucket_bytes_(context.sizes.bucket_bytes(domain_)),
        memory_(std::move(memory)) {}

  Buffer bucket(int index) const override {
    return memory_.Slice(index * bucket_bytes_, bucket_bytes_);
  }

  bool needs_fp32() const override { return false; }
  bool takes_loose_rows() const override { return false; }

  // The codes of two rows or more leave room for it at the bucket's end.
  float* own_row(int index) const override {
    if (HasHostRelay(group_)) return nullptr;
    return bucket(index).as<float>() + (domain_.ranks - 1) * context_.sizes.width(domain_);
  }

  Rows Start(int index, std::vector<Piece> /*loose*/, DType dtype, const Round& round,
             const std::string& label, WriteEarlier /*write_earlier*/) override {
    const Elements packed = {bucket(index).data(), dtype};
    if (float* own = own_row(index)) return Exchange(packed, {own}, round.width, label);
    const RoundCoder::Sender host = {RoundCoder::Sender::Kind::kHost,
                                     domain_.replica * domain_.ranks + OwnHost(group_).front()};
    return RelayThroughHosts(context_, group_, packed, received(), round.width, label, round.dtype,
                             [&](BucketRange range, Elements sums, Elements to) {
                               return coder_.Encode(host, round, 0, range, sums, to);
                             });
  }

  void Finish(const std::string& /*label*/) override {}

 private:
  char* received() const { return memory_.data() + kBuckets * bucket_bytes_; }

  // Adds the other ranks' rows for this one to its `own`.
  Rows Exchange(Elements packed, Elements own, int64_t width, const std::string& label) const {
    const int64_t bytes = BytesOf(packed.dtype, width);
    Collective call = {.kind = Kind::kAllToAll,
                       .label = label,
                       .bytes = bytes,
                       .sends = std::vector<Piece>(domain_.ranks),
                       .receives = std::vector<Piece>(domain_.ranks)};
    for (int peer = 0; peer < domain_.ranks; ++peer) {
      if (peer == domain_.rank) continue;
      call.sends[peer] = Piece(static_cast<char*>(packed.data) + peer * bytes, bytes);
      call.receives[peer] =
          Piece(received() + (peer - (peer > domain_.rank ? 1 : 0)) * bytes, bytes);
    }
    group_.reduce->Launch(context_.reduce, std::move(call));
    context_.kernels.Sum(context_.reduce, {{.first_row = {received(), packed.dtype},
                                            .row_stride = width,
                                            .rows = domain_.ranks - 1,
                                            .to = own,
                                            .count = width,
                                            .add = true}});
    return {own, width, 1};
  }

  const Context& context_;
  const Domain& domain_;
  const Subgroup& group_;
  const RoundCoder& coder_;
  const int64_t bucket_bytes_;
  const Buffer memory_;
};

// A shard group on one host leaves the encoding to its replicas, since theirs is the slow link.
bool SendsCodes(const Context& context, int domain) {
  const Layout& layout = context.layout;
  const Domain& own = layout.domains()[domain];
  if (own.ranks == 1 || (own.replicas > 1 && context.shard_group(domain).hosts.size() == 1)) {
    return false;
  }
  return std::ranges::any_of(layout.ids(),
                             [&](ParamId id) { return IsCoded(layout[id].round_dtype); });
}

}  // namespace

absl::StatusOr<std::unique_ptr<ReduceStrategy>> MakeReduceStrategy(const Context& context,
                                                                   int domain,
                                                                   const RoundCoder& coder) {
  const Domain& own = context.layout.domains()[domain];
  const bool ordered = context.options.reduction() == EngineOptions::ORDERED;
  const bool coded = SendsCodes(context, domain);
  const int64_t bytes = ReduceStrategy::kBuckets * context.sizes.bucket_bytes(own);
  if (ordered && context.options.share_memory() && !coded) {
    SHARDLINE_ASSIGN_OR_RETURN(
        Buffer memory, AllocateIn(BufferTable::MemoryKind::kShared, context,
                                  MemoryCategory::kBuckets, own.ranks * bytes, "buckets", domain));
    return std::make_unique<SharedStrategy>(context, domain, std::move(memory));
  }
  const int64_t received = context.sizes.received_bytes(context.options, own);
  SHARDLINE_ASSIGN_OR_RETURN(Buffer memory, context.ledger.Allocate(MemoryCategory::kBuckets,
                                                                    bytes + received, "buckets"));
  if (coded) return std::make_unique<CodedStrategy>(context, domain, coder, std::move(memory));
  return std::make_unique<CopiedStrategy>(context, domain, std::move(memory));
}

}  // namespace shardline
