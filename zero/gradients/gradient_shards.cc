#include "zero/gradients/gradient_shards.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

BufferTable MakeTable(const Context& context) {
  const bool whole = context.layout.shards_lie_in_sums();
  return {context,
          whole ? MemoryCategory::kWholeGradients : MemoryCategory::kGradientShards,
          "gradients",
          whole ? BufferTable::Extent::kWhole : BufferTable::Extent::kShard,
          BufferTable::Precision::kOfGradient,
          MemoryKindOf(context.layout.state_tier(), /*pinned=*/true)};
}

}  // namespace

GradientShards::GradientShards(const Context& context)
    : context_(context),
      coder_(context),
      replicas_(context, coder_),
      shards_(MakeTable(context)),
      saved_(context.layout.size()),
      slots_(context.layout.size()),
      started_(context.layout.size()),
      unaveraged_(context.layout.size()) {
  std::vector<ParamId> ids = context.layout.ids();
  const auto counts = [&](ParamId id) { return context.layout.IsFirstCopy(id); };
  counted_ = std::ranges::stable_partition(ids, counts).begin() - ids.begin();
  for (int64_t slot = 0; slot < std::ssize(ids); ++slot) slots_[ids[slot]] = slot;
}

absl::StatusOr<std::unique_ptr<GradientShards>> GradientShards::Create(const Context& context) {
  auto shards = absl::WrapUnique(new GradientShards(context));
  SHARDLINE_RETURN_IF_ERROR(shards->AllocateBuckets());
  if (!context.device.is_host()) shards->ConnectPeers();
  const auto bytes = static_cast<int64_t>(context.layout.size() * sizeof(double));
  SHARDLINE_ASSIGN_OR_RETURN(
      shards->squares_,
      context.ledger.Allocate(MemoryCategory::kGradientShards, bytes, "gradient norms"));
  context.kernels.Fill(context.compute, shards->squares_.data(), 0, bytes);
  if (context.layout.reproducible()) {
    SHARDLINE_ASSIGN_OR_RETURN(
        shards->exact_squares_,
        context.ledger.Allocate(MemoryCategory::kGradientShards, kLimbs * bytes, "gradient norms"));
    context.kernels.Fill(context.compute, shards->exact_squares_.data(), 0, kLimbs * bytes);
  }
  if (!shards->offloaded()) return shards;
  for (Chunk& chunk : shards->chunks_) {
    SHARDLINE_ASSIGN_OR_RETURN(
        chunk.memory, context.ledger.Allocate(MemoryCategory::kStaging,
                                              context.sizes.width(context.layout) * kFloatBytes,
                                              "gradients that are being offloaded"));
  }
  return shards;
}

absl::Status GradientShards::Park(bool pinned, const ParamSet& present) {
  return shards_.Park(pinned, [&](ParamId id) { return present.Has(id); });
}

absl::Status GradientShards::AllocateBuckets() {
  while (!context_.layout.alone() && strategies_.size() < context_.layout.domains().size()) {
    SHARDLINE_ASSIGN_OR_RETURN(
        auto strategy, MakeReduceStrategy(context_, static_cast<int>(strategies_.size()), coder_));
    strategies_.push_back(std::move(strategy));
  }
  return replicas_.Allocate();
}

void GradientShards::FreeBuckets() {
  strategies_.clear();
  replicas_.Free();
}

absl::Status GradientShards::Unpark() {
  SHARDLINE_RETURN_IF_ERROR(AllocateBuckets());
  return shards_.Unpark();
}

// NCCL allocates its buffers for a pair of ranks when they first exchange. In the first backward
// pass, activations could have left no room for those. So a round of garbage comes now.
void GradientShards::ConnectPeers() {
  const Layout& layout = context_.layout;
  for (int domain = 0; domain < std::ssize(strategies_); ++domain) {
    const auto is_exchanged = [&](ParamId id) {
      return layout[id].trainable && layout[id].domain == domain &&
             (layout[id].round_dtype != DType::kFloat32 || layout.reproducible());
    };
    const auto first = std::ranges::find_if(layout.ids(), is_exchanged);
    if (first == layout.ids().end() || strategies_[domain]->needs_fp32()) continue;
    context_.reduce.WaitFor(context_.compute);
    const Round round = {layout[*first].round_dtype, context_.sizes.max_width, {}, domain};
    strategies_[domain]->Start(0, {}, PackedType(round, /*widen=*/false), round,
                               "the first exchange of gradients", [](float* /*row*/) {});
    context_.compute.WaitFor(context_.reduce);
  }
  replicas_.Connect();
}

// The buckets take turns, so that the backward pass packs one while another travels:
// 1. The compute stream waits until the bucket's last round has ended, and packs it. The caller's
//    gradients are not read after that, unless they are lent.
// 2. The reduce stream waits for the packing, brings the rows to their owners, and adds this rank's
//    to its shards.
// 3. After ReduceStrategy::Finish no rank reads the bucket, which `free_` records for step 1.
void GradientShards::Reduce(const Round& round, bool widen, bool averages,
                            absl::FunctionRef<Elements(ParamId)> source, const Buffer& lent) {
  ReduceStrategy& strategy = *strategies_[round.domain];
  const DType dtype = PackedType(round, widen);
  if (free_[next_] != nullptr) context_.compute.Wait(free_[next_]);
  std::vector<Piece> loose = LooseRows(round, dtype, lent);
  lent_[next_] = loose.empty() ? Buffer() : lent;
  if (loose.empty())
    Pack(round, {strategy.bucket(next_).data(), dtype}, {strategy.own_row(next_)}, source);

  const std::string label = absl::StrCat("the reduction of ", Describe(context_.layout, round));
  context_.reduce.WaitFor(context_.compute);
  const Ranges::Range range = context_.ranges.OnDevice(context_.reduce, [&] {
    const int64_t bytes =
        BytesOf(dtype, round.width) * context_.layout.domains()[round.domain].owners;
    return Ranges::Sized("reduce_gradients", bytes, Describe(context_.layout, round));
  });
  Accumulate(round, Predivisor(dtype),
             strategy.Start(next_, std::move(loose), dtype, round, label,
                            [&](float* row) { WriteEarlier(round, row); }),
             averages);
  strategy.Finish(label);
  free_[next_] = context_.reduce.Record();
  next_ = (next_ + 1) % ReduceStrategy::kBuckets;
}

DType GradientShards::PackedType(const Round& round, bool widen) const {
  const ReduceStrategy& strategy = *strategies_[round.domain];
  if (strategy.own_row(next_) != nullptr) return round.dtype;
  widen = (widen && !context_.options.has_communication_type()) || strategy.needs_fp32();
  return widen ? DType::kFloat32 : coder_.PlainType(round);
}

// Dividing would round gradients that travel in their own 16 bits, and their sum is in fp32 anyway.
double GradientShards::Predivisor(DType dtype) const {
  const bool divides = dtype == DType::kFloat32 || context_.options.has_communication_type();
  return divides ? context_.predivide_factor() : 1;
}

// A large gradient's last rounds are packed, or it would stay in memory beside the next one.
std::vector<Piece> GradientShards::LooseRows(const Round& round, DType dtype,
                                             const Buffer& whole) const {
  const Layout& layout = context_.layout;
  const Segment& segment = round.segments.front();
  const Param& param = layout[segment.id];
  const int owners = layout.owners(segment.id);
  const bool as_it_is = whole && dtype == param.dtype && Predivisor(dtype) == 1 &&
                        Filled(layout, segment, owners - 1) == round.width;
  const bool lingers = whole.size() > ReduceStrategy::kBuckets * context_.bucket_bytes() &&
                       segment.begin + ReduceStrategy::kBuckets * round.width >= param.shard_numel;
  if (!as_it_is || lingers || !strategies_[round.domain]->takes_loose_rows()) return {};
  std::vector<Piece> rows;
  for (int64_t first = segment.begin; std::ssize(rows) < owners; first += param.shard_numel) {
    rows.emplace_back(whole.data() + first * SizeOf(dtype), round.width * SizeOf(dtype));
  }
  return rows;
}

void GradientShards::Pack(const Round& round, Elements bucket, Elements own_row,
                          absl::FunctionRef<Elements(ParamId)> source) {
  const Layout& layout = context_.layout;
  const Domain& domain = layout.domains()[round.domain];
  std::vector<ConvertJob> jobs;
  for (const Segment& segment : round.segments) {
    const Elements whole = source(segment.id);
    const Param& param = layout[segment.id];
    // The owners from `begin` to `end`, whose rows must be equally full, into rows from `to` on.
    const auto add = [&](int begin, int end, Elements to) {
      if (begin >= end || Filled(layout, segment, begin) == 0) return;
      const int64_t first = begin * param.shard_numel + segment.begin;
      jobs.push_back({.from = whole + first,
                      .to = to + segment.column,
                      .count = Filled(layout, segment, begin),
                      .scale = static_cast<float>(1 / Predivisor(bucket.dtype)),
                      .rows = end - begin,
                      .from_stride = param.shard_numel,
                      .to_stride = round.width});
      if (!IsCoded(to.dtype)) return;
      jobs.back().dither =
          coder_.DitherFor({RoundCoder::Sender::Kind::kRank, layout.rank()}, segment.id, first);
    };
    // The owners whose shards have no padding, and the one in whose shard the parameter ends.
    const auto full = static_cast<int>(param.numel / param.shard_numel);
    const auto add_to_bucket = [&](int begin, int end) {
      add(begin, std::min(end, full), bucket + begin * round.width);
      if (begin <= full && full < end) add(full, full + 1, bucket + full * round.width);
    };
    if (own_row.data == nullptr) {
      add_to_bucket(0, domain.owners);
      continue;
    }
    add_to_bucket(0, domain.owner);
    add(domain.owner, domain.owner + 1, own_row);
    add_to_bucket(domain.owner + 1, domain.owners);
  }
  context_.kernels.Convert(context_.compute, std::move(jobs));
}

void GradientShards::WriteEarlier(const Round& round, float* row) {
  std::vector<ConvertJob> jobs;
  jobs.reserve(round.segments.size());
  for (const Segment& segment : round.segments) {
    const Elements shard = {started_.Has(segment.id) ? shards_.Locate(segment.id).data : nullptr,
                            shards_.Type(segment.id)};
    jobs.push_back({shard + segment.begin, Elements{row} + segment.column,
                    Filled(context_.layout, segment, context_.layout.owner(segment.id))});
  }
  context_.kernels.Convert(context_.reduce, std::move(jobs));
}

void GradientShards::Accumulate(const Round& round, double predivisor,
                                const ReduceStrategy::Rows& rows, bool averages) {
  const Layout& layout = context_.layout;
  const int replicas = layout.domains()[round.domain].replicas;
  const auto scale = static_cast<float>(predivisor * rows.divided_by * replicas / layout.divisor());
  averages &= replicas > 1;
  std::vector<Sum> sums;
  for (const Segment& segment : round.segments) {
    sums.push_back({segment.id,
                    segment.begin,
                    {.first_row = rows.first + segment.column,
                     .row_stride = rows.stride,
                     .rows = rows.count,
                     .count = Filled(layout, segment, layout.owner(segment.id)),
                     .scale = layout.reproducible() ? 1 : scale,
                     .add = started_.Has(segment.id) && !rows.has_earlier,
                     .squares = SquaresOf(segment.id),
                     .add_squares = segment.begin > 0}});
    if (IsLast(layout, segment)) started_.Add(segment.id);
    replicas == 1 || averages ? unaveraged_.Remove(segment.id) : unaveraged_.Add(segment.id);
  }
  Run(sums, averages ? &round : nullptr);
}

std::vector<ParamId> GradientShards::Unaveraged(const ParamSet& ids) const {
  std::vector<ParamId> found = unaveraged_.Ids();
  std::erase_if(found, [&](ParamId id) { return !ids.Has(id); });
  return found;
}

void GradientShards::AverageReplicas(std::span<const ParamId> ids) {
  for (const Round& round : MakeRounds(context_.layout, ids, context_.sizes.max_width)) {
    Accumulate(round, 1, {.first = {}, .stride = 0, .count = 0}, /*averages=*/true);
  }
  JoinReplicas();
}

// The sums run on the reduce stream, in order with the rounds. That waits for the compute stream to
// produce `own`, and the compute stream then waits for it, so that the caller may free `own`.
void GradientShards::WriteLocally(ParamId id, Elements own, bool add) {
  const Layout& layout = context_.layout;
  const int64_t width = offloaded() ? context_.sizes.max_width : layout[id].shard_numel;
  context_.reduce.WaitFor(context_.compute);
  for (int64_t begin = 0; begin == 0 || begin < layout.Owned(id); begin += width) {
    const Sum sum = {id,
                     begin,
                     {.first_row = own + begin,
                      .count = std::min(width, layout.Owned(id) - begin),
                      .add = add && started_.Has(id),
                      .squares = SquaresOf(id),
                      .add_squares = begin > 0}};
    Run({&sum, 1});
  }
  context_.compute.WaitFor(context_.reduce);
  started_.Add(id);
}

// Shards on the device are summed in place. Offloaded ones pass through a ring of chunks:
// 1. The reduce stream waits until the chunk's last contents have been saved.
// 2. It loads the shards that are added to, each after its own last save. That save ran on the copy
//    stream, perhaps from another chunk, so step 1 does not cover it.
// 3. It runs the sums, and the replica stream any average that follows them.
// 4. The copy stream waits for the sums and saves them, while the reduce stream goes on to the next
//    round. Its event serves steps 1 and 2 of later rounds.
void GradientShards::Run(std::span<const Sum> sums, const Round* averaged) {
  std::vector<SumJob> jobs;
  jobs.reserve(sums.size());
  if (!offloaded()) {
    for (const auto& [id, begin, job] : sums) {
      jobs.emplace_back(job).to = Elements{shards_.Locate(id).data, shards_.Type(id)} + begin;
    }
    Launch(sums, std::move(jobs), averaged);
    return;
  }

  Chunk& chunk = chunks_[next_chunk_++ % chunks_.size()];
  if (chunk.free != nullptr) context_.reduce.Wait(chunk.free);
  std::vector<Mover::Move> loads;
  std::vector<Mover::Move> saves;
  char* room = chunk.memory.data();
  for (const auto& [id, begin, job] : sums) {
    const DType dtype = shards_.Type(id);
    const Location stored = shards_.Locate(id);
    jobs.emplace_back(job).to = {room, dtype};
    if (stored.tier == Tier::DEVICE) {
      jobs.back().to = Elements{stored.data, dtype} + begin;
      continue;
    }
    if (job.count == 0) continue;
    saves.push_back({stored.Slice(BytesOf(dtype, begin), BytesOf(dtype, job.count)), room});
    room += BytesOf(dtype, RoundUp(job.count, kBlockElements));
    if (!job.add) continue;
    loads.push_back(saves.back());
    if (begin == 0) context_.reduce.Wait(saved_[id]);
  }
  Mover& mover = *context_.tiers.state().mover;
  mover.Load(context_.reduce, loads);
  Launch(sums, std::move(jobs), averaged);
  context_.copy.WaitFor(averaged != nullptr ? context_.replicate : context_.reduce);
  mover.Save(context_.copy, saves);
  chunk.free = context_.copy.Record();
  for (const Sum& sum : sums) saved_[sum.id] = chunk.free;
}

void GradientShards::Launch(std::span<const Sum> sums, std::vector<SumJob> jobs,
                            const Round* averaged) {
  if (averaged != nullptr) {
    std::vector<SumJob> own = jobs;
    for (SumJob& job : own) job.squares = nullptr;  // Only those of the average count.
    if (own.front().rows > 0) context_.kernels.Sum(context_.reduce, std::move(own));
    context_.replicate.WaitFor(context_.reduce);
    replicas_.Average(*averaged, jobs);
    return;
  }
  if (!exact_squares_) return context_.kernels.Sum(context_.reduce, std::move(jobs));
  for (SumJob& job : jobs) job.in_order = true;
  context_.kernels.Sum(context_.reduce, jobs);
  for (size_t i = 0; i < jobs.size(); ++i) {
    double* limbs = exact_squares_.as<double>() + kLimbs * slots_[sums[i].id];
    if (sums[i].begin == 0)
      context_.kernels.Fill(context_.reduce, limbs, 0, kLimbs * sizeof(double));
    context_.kernels.AddSquares(context_.reduce, static_cast<const float*>(jobs[i].to.data),
                                jobs[i].count, limbs);
  }
}

void GradientShards::Finish(Stream& stream) const {
  stream.WaitFor(context_.reduce);
  if (!offloaded()) return;
  stream.WaitFor(context_.copy);
  context_.tiers.state().mover->Finish(stream);
}

Buffer GradientShards::WholeArray(ParamId id) const {
  return context_.layout.shards_lie_in_sums() && !started_.Has(id) ? shards_[id] : Buffer();
}

// The reduce stream zeroes the norms after the compute stream's work so far. Where shards lie in
// whole arrays, the compute stream writes those next, so it first waits for the last sums.
void GradientShards::BeginClear() {
  if (context_.layout.shards_lie_in_sums()) Finish(context_.compute);
  context_.reduce.WaitFor(context_.compute);
}

void GradientShards::Clear(ParamId id) {
  BeginClear();
  const int64_t count = terms(context_.layout);
  double* own = (exact_squares_ ? exact_squares_ : squares_).as<double>();
  context_.kernels.Fill(context_.reduce, own + count * slots_[id], 0,
                        count * int64_t{sizeof(double)});
  started_.Remove(id);
  unaveraged_.Remove(id);
}

void GradientShards::ReturnLent() {
  for (size_t bucket = 0; bucket < lent_.size(); ++bucket) {
    if (lent_[bucket]) context_.compute.Wait(free_[bucket]);
    lent_[bucket] = {};
  }
}

void GradientShards::Clear() {
  BeginClear();
  for (const Buffer* squares : {&squares_, &exact_squares_}) {
    context_.kernels.Fill(context_.reduce, squares->data(), 0, squares->size());
  }
  started_.Clear();
  unaveraged_.Clear();
}

}  // namespace shardline
