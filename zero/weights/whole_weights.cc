#include "zero/weights/whole_weights.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {

WholeWeights::WholeWeights(const Context& context)
    : context_(context),
      weights_(context, MemoryCategory::kWholeWeights, "weights", BufferTable::Extent::kWhole,
               BufferTable::Precision::kOfParam) {}

absl::Status WholeWeights::Allocate() {
  if (context_.layout.domains().front().owners > 1 && !staging_) {
    SHARDLINE_ASSIGN_OR_RETURN(
        staging_, context_.ledger.Allocate(MemoryCategory::kBuckets, context_.bucket_bytes(),
                                           "small weights"));
  }
  SHARDLINE_RETURN_IF_ERROR(weights_.Ensure(context_.layout.IdsWhere(&Param::sharded, false)));
  allocated_ = true;
  return absl::OkStatus();
}

void WholeWeights::Free() {
  weights_.Clear();
  staging_ = {};
  allocated_ = false;
}

void WholeWeights::Publish(std::span<const ParamId> ids) {
  std::vector<std::vector<Collective>> in_place(context_.layout.domains().size());
  for (const Round& round :
       MakeRounds(context_.layout, ids, context_.sizes.max_width, &Param::dtype)) {
    const Segment& first = round.segments.front();
    if (context_.layout.owners(first.id) == 1) continue;
    if (round.segments.size() > 1) {
      PublishTogether(round);
    } else if (first.begin == 0) {  // A weight that travels alone goes in place, all at once.
      in_place[round.domain].push_back(
          AllGather(round, weights_[first.id].data(), context_.layout[first.id].shard_bytes()));
    }
  }
  for (int domain = 0; domain < std::ssize(in_place); ++domain) {
    context_.shard_group(domain).reduce->LaunchTogether(context_.reduce,
                                                        std::move(in_place[domain]));
  }
}

void WholeWeights::PublishTogether(const Round& round) {
  const Domain& domain = context_.layout.domains()[round.domain];
  const Elements rows{staging_.data(), round.dtype};
  std::vector<ConvertJob> pack;
  std::vector<ConvertJob> unpack;
  for (const Segment& segment : round.segments) {
    const auto shard = [&](int owner) {
      return weights_.elements(segment.id) + owner * segment.length;
    };
    const auto packed = [&](int owner) { return rows + (owner * round.width + segment.column); };
    const int own = domain.owner;
    pack.push_back({.from = shard(own), .to = packed(own), .count = segment.length});
    for (const auto& [first, end] : {std::pair(0, own), std::pair(own + 1, domain.owners)}) {
      if (first == end) continue;
      unpack.push_back({.from = packed(first),
                        .to = shard(first),
                        .count = segment.length,
                        .rows = end - first,
                        .from_stride = round.width,
                        .to_stride = segment.length});
    }
  }
  context_.kernels.Convert(context_.reduce, std::move(pack));
  context_.shard_group(round.domain)
      .reduce->Launch(context_.reduce,
                      AllGather(round, staging_.data(), round.width * SizeOf(round.dtype)));
  context_.kernels.Convert(context_.reduce, std::move(unpack));
}

Collective WholeWeights::AllGather(const Round& round, char* rows, int64_t row_bytes) const {
  return {.kind = Collective::Kind::kAllGather,
          .label = absl::StrCat("the update of ", Describe(context_.layout, round)),
          .send = rows + context_.layout.domains()[round.domain].owner * row_bytes,
          .receive = rows,
          .bytes = row_bytes};
}

}  // namespace shardline
