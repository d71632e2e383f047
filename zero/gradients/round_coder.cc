#include "zero/gradients/round_coder.h"

#include <array>
#include <span>

#include "core/base/fingerprint.h"

namespace shardline {

DType RoundCoder::PlainType(const Round& round) const {
  if (!IsCoded(round.dtype)) return round.dtype;
  if (context_.options.has_communication_type()) {
    const ParamSpec::Type type = context_.options.communication_type();
    if (type == ParamSpec::BFLOAT16) return DType::kBFloat16;
    return type == ParamSpec::FLOAT16 ? DType::kFloat16 : DType::kFloat32;
  }
  const auto dtype_of = [&](const Segment& segment) { return context_.layout[segment.id].dtype; };
  const bool is_mixed = std::ranges::adjacent_find(round.segments, std::ranges::not_equal_to(),
                                                   dtype_of) != round.segments.end();
  return is_mixed || round.segments.empty() ? DType::kFloat32 : dtype_of(round.segments.front());
}

Dither RoundCoder::DitherFor(Sender sender, ParamId id, int64_t first) const {
  const std::array<int64_t, 5> words = {step_, passes_, static_cast<int64_t>(sender.kind),
                                        sender.number, static_cast<int64_t>(id)};
  // A key of 0 would round to nearest.
  return {Fingerprint(std::as_bytes(std::span(words))) | 1, first};
}

std::vector<ConvertJob> RoundCoder::Encode(Sender sender, const Round& round, int first_owner,
                                           BucketRange range, Elements from, Elements to) const {
  const Layout& layout = context_.layout;
  std::vector<ConvertJob> jobs;
  for (int64_t row = range.begin / round.width; row * round.width < range.end; ++row) {
    const int owner = first_owner + static_cast<int>(row);
    for (const Segment& segment : round.segments) {
      const int64_t start = row * round.width + segment.column;
      const BucketRange part = range.Within({start, start + Filled(layout, segment, owner)});
      if (part.size() == 0) continue;
      const int64_t first = owner * layout[segment.id].shard_numel + segment.begin;
      jobs.push_back({.from = from + (part.begin - range.begin),
                      .to = to + (part.begin - range.begin),
                      .count = part.size(),
                      .dither = DitherFor(sender, segment.id, first + part.begin - start)});
    }
  }
  return jobs;
}

}  // namespace shardline
