#include "zero/gradients/replica_exchange.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {

using Sender = RoundCoder::Sender;

absl::Status ReplicaExchange::Allocate() {
  const int64_t bytes = context_.sizes.replica_row_bytes(context_.layout);
  if (bytes == 0 || row_) return absl::OkStatus();
  SHARDLINE_ASSIGN_OR_RETURN(
      row_, context_.ledger.Allocate(MemoryCategory::kBuckets, bytes, "the replicas' bucket"));
  context_.kernels.Fill(context_.compute, row_.data(), 0, bytes);
  context_.replicate.WaitFor(context_.compute);
  return absl::OkStatus();
}

void ReplicaExchange::Connect() {
  if (!row_ || context_.layout.size() == 0) return;
  const DType dtype = TypeFor(context_.layout[{}].round_dtype);
  const std::string label = "the first exchange between replicas";
  for (const Subgroup& replicas : context_.subgroups.replicas) {
    if (replicas.reduce == nullptr) continue;
    dtype == DType::kFloat32
        ? SumInTransit(*replicas.reduce, context_.sizes.max_width, label)
        : AverageNarrow(*replicas.reduce, {dtype, context_.sizes.max_width}, label);
  }
  context_.compute.WaitFor(context_.replicate);
}

// The shards are sums in fp32 and travel so, unless the user has asked for fewer bits.
void ReplicaExchange::Average(const Round& round, std::span<const SumJob> jobs) {
  const Layout& layout = context_.layout;
  Communicator& replicas = *context_.subgroups.replicas[round.domain].reduce;
  const DType dtype = TypeFor(round.dtype);
  std::vector<ConvertJob> pack;
  pack.reserve(jobs.size());
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Segment& segment = round.segments[i];
    pack.push_back({jobs[i].to, Elements{row_.data(), dtype} + segment.column, jobs[i].count});
    if (!IsCoded(dtype)) continue;
    pack.back().dither =
        coder_.DitherFor({Sender::Kind::kReplica, layout.rank()}, segment.id,
                         layout.owner(segment.id) * layout[segment.id].shard_numel + segment.begin);
  }
  context_.kernels.Convert(context_.replicate, std::move(pack));

  const std::string label = absl::StrCat("the replicas' average of ", Describe(layout, round));
  const bool is_sum = dtype == DType::kFloat32;
  const Elements result =
      is_sum ? SumInTransit(replicas, round.width, label) : AverageNarrow(replicas, round, label);
  std::vector<SumJob> unpack;
  unpack.reserve(jobs.size());
  for (size_t i = 0; i < jobs.size(); ++i) {
    unpack.push_back({.first_row = result + round.segments[i].column,
                      .to = jobs[i].to,
                      .count = jobs[i].count,
                      .scale = is_sum ? 1 / static_cast<float>(replicas.size()) : 1,
                      .squares = jobs[i].squares,
                      .add_squares = jobs[i].add_squares});
  }
  context_.kernels.Sum(context_.replicate, std::move(unpack));
}

Elements ReplicaExchange::SumInTransit(Communicator& replicas, int64_t width,
                                       const std::string& label) {
  replicas.Launch(context_.replicate, {.kind = Collective::Kind::kAllReduce,
                                       .label = label,
                                       .send = row_.data(),
                                       .receive = row_.data(),
                                       .bytes = width * kFloatBytes});
  return {row_.data()};
}

// A library would round after every replica. So each replica gets a share of all rows, averages it
// in fp32, and gives it to the others. The row's second half receives, and its first, once it has
// been sent, has the room for the fp32 values.
Elements ReplicaExchange::AverageNarrow(Communicator& replicas, const Round& round,
                                        const std::string& label) {
  const DType dtype = round.dtype;
  const int64_t share = RoundUp(CeilDiv(round.width, replicas.size()), kBlockElements);
  const Elements received = {row_.data() + share * replicas.size() * kFloatBytes / 2, dtype};
  Collective call = {.kind = Collective::Kind::kAllToAll,
                     .label = label,
                     .send = row_.data(),
                     .receive = received.data,
                     .bytes = BytesOf(dtype, share)};
  replicas.Launch(context_.replicate, call);
  context_.kernels.Sum(context_.replicate, {{.first_row = received,
                                             .row_stride = share,
                                             .rows = replicas.size(),
                                             .to = {row_.data()},
                                             .count = share,
                                             .scale = 1 / static_cast<float>(replicas.size())}});

  const Elements averages = {received.data, IsCoded(dtype) ? DType::kInt8 : dtype};
  const int64_t first = share * replicas.rank();
  const Elements own = averages + first;
  std::vector<ConvertJob> jobs = {{{row_.data()}, own, share}};
  if (IsCoded(dtype)) {
    jobs = coder_.Encode({Sender::Kind::kAllReplicas}, round,
                         context_.layout.domains()[round.domain].owner,
                         {first, std::min(first + share, round.width)}, {row_.data()}, own);
  }
  context_.kernels.Convert(context_.replicate, std::move(jobs));
  call.kind = Collective::Kind::kAllGather;
  call.send = own.data;
  call.bytes = BytesOf(averages.dtype, share);
  replicas.Launch(context_.replicate, std::move(call));
  return averages;
}

}  // namespace shardline
