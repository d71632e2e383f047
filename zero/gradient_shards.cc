#include "zero/gradient_shards.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "core/status_macros.h"

namespace shardline {

GradientShards::GradientShards(const Context& context)
    : context_(context),
      predivide_(context.predivide_factor()),
      shards_(context, Holding::kGradientShards, "gradients", BufferTable::Extent::kShard,
              BufferTable::Precision::kFloat32),
      started_(context.layout.size()) {}

absl::StatusOr<std::unique_ptr<GradientShards>> GradientShards::Create(const Context& context) {
  auto shards = absl::WrapUnique(new GradientShards(context));
  if (!context.layout.alone()) {
    SHARDLINE_ASSIGN_OR_RETURN(shards->reduction_, MakeReduction(context));
  }
  const auto bytes = static_cast<int64_t>(context.layout.size() * sizeof(double));
  SHARDLINE_ASSIGN_OR_RETURN(
      shards->squares_, context.ledger.Allocate(Holding::kGradientShards, bytes, "gradient norms"));
  context.kernels.Fill(context.compute, shards->squares_.data(), 0, bytes);
  return shards;
}

void GradientShards::Reduce(const Round& round, bool widen,
                            absl::FunctionRef<Elements(ParamId)> source) {
  widen |= reduction_->sums_in_transit() || predivide_ != 1;
  const DType dtype = widen ? DType::kFloat32 : round.dtype;
  if (free_[next_] != nullptr) context_.compute.Wait(free_[next_]);
  Pack(round, {reduction_->bucket(next_).data(), dtype}, source);

  const std::string label = absl::StrCat("the reduction of ", Describe(context_.layout, round));
  context_.reduce.WaitFor(context_.compute);
  Accumulate(round, reduction_->Start(next_, dtype, round.width, label));
  reduction_->Finish(label);
  free_[next_] = context_.reduce.Record();
  next_ = (next_ + 1) % Reduction::kBuckets;
}

void GradientShards::Pack(const Round& round, Elements bucket,
                          absl::FunctionRef<Elements(ParamId)> source) {
  const Layout& layout = context_.layout;
  std::vector<ConvertJob> jobs;
  for (const Segment& segment : round.segments) {
    const Elements whole = source(segment.id);
    for (int owner = 0; owner < layout.owners() && Filled(layout, segment, owner) > 0; ++owner) {
      jobs.push_back({.from = whole + (owner * layout[segment.id].shard_numel + segment.begin),
                      .to = bucket + (owner * round.width + segment.column),
                      .count = Filled(layout, segment, owner),
                      .scale = static_cast<float>(1 / predivide_)});
    }
  }
  context_.kernels.Convert(context_.compute, std::move(jobs));
}

void GradientShards::Accumulate(const Round& round, const Reduction::Rows& rows) {
  const Layout& layout = context_.layout;
  std::vector<SumJob> jobs;
  for (const Segment& segment : round.segments) {
    jobs.push_back(
        {.first_row = rows.first + segment.column,
         .row_stride = rows.stride,
         .rows = rows.count,
         .to = shards_[segment.id].as<float>() + segment.begin,
         .count = Filled(layout, segment, layout.owner()),
         .scale = rows.averaged ? 1 : static_cast<float>(predivide_ / layout.world_size()),
         .add = started_.Has(segment.id),
         .squares = SquaresOf(segment.id),
         .add_squares = segment.begin > 0});
    if (IsLast(layout, segment)) started_.Add(segment.id);
  }
  context_.kernels.Sum(context_.reduce, std::move(jobs));
}

void GradientShards::Take(ParamId id, Elements whole, bool add) {
  context_.reduce.WaitFor(context_.compute);
  context_.kernels.Sum(context_.reduce, {{.first_row = context_.layout.OwnPart(id, whole),
                                          .to = shards_[id].as<float>(),
                                          .count = context_.layout.Owned(id),
                                          .add = add && started_.Has(id),
                                          .squares = SquaresOf(id)}});
  context_.compute.WaitFor(context_.reduce);
  started_.Add(id);
}

void GradientShards::Clear() {
  context_.reduce.WaitFor(context_.compute);
  context_.kernels.Fill(context_.reduce, squares_.data(), 0, squares_.size());
  started_.Clear();
}

}  // namespace shardline
