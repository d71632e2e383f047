#include "zero/checkpoint/regions.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

// A range, and how many indices its region has before it in that dimension.
struct PlacedRange {
  int64_t begin;
  int64_t end;
  int64_t place;
};

// Without the empty ones.
std::vector<PlacedRange> SortRanges(const std::vector<IndexRange>& ranges) {
  std::vector<PlacedRange> sorted;
  int64_t place = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin < end) sorted.push_back({begin, end, place});
    place += end - begin;
  }
  std::ranges::sort(sorted, {}, &PlacedRange::begin);
  return sorted;
}

// The indices that both have in one dimension, in the order of `wanted`.
std::vector<CommonRun> CommonIndices(const std::vector<IndexRange>& wanted,
                                     const std::vector<IndexRange>& stored) {
  const std::vector<PlacedRange> ours = SortRanges(wanted);
  const std::vector<PlacedRange> theirs = SortRanges(stored);
  std::vector<CommonRun> runs;
  for (auto a = ours.begin(), b = theirs.begin(); a != ours.end() && b != theirs.end();) {
    const int64_t begin = std::max(a->begin, b->begin);
    const int64_t end = std::min(a->end, b->end);
    if (begin < end) {
      runs.push_back({a->place + begin - a->begin, b->place + begin - b->begin, end - begin});
    }
    ++(a->end < b->end ? a : b);
  }
  std::ranges::sort(runs, {}, &CommonRun::wanted);
  return runs;
}

// One dimension of two regions, with the elements that a step along it passes in each.
struct CommonAxis {
  std::vector<CommonRun> runs;
  int64_t wanted_stride;
  int64_t stored_stride;
};

absl::Status WalkAxes(std::span<const CommonAxis> axes, int64_t wanted, int64_t stored,
                      int64_t begin, int64_t end,
                      absl::FunctionRef<absl::Status(const CommonRun&)> visit) {
  const CommonAxis& axis = axes.front();
  for (const CommonRun& run : axis.runs) {
    const int64_t ours = wanted + run.wanted * axis.wanted_stride;
    const int64_t theirs = stored + run.stored * axis.stored_stride;
    const int64_t from = std::max(begin, ours) - ours;
    const int64_t to = std::min(end, ours + run.count * axis.wanted_stride) - ours;
    if (from >= to) continue;
    if (axes.size() == 1) {
      SHARDLINE_RETURN_IF_ERROR(visit({ours + from, theirs + from, to - from}));
      continue;
    }
    for (int64_t i = from / axis.wanted_stride; i < CeilDiv(to, axis.wanted_stride); ++i) {
      SHARDLINE_RETURN_IF_ERROR(WalkAxes(axes.subspan(1), ours + i * axis.wanted_stride,
                                         theirs + i * axis.stored_stride, begin, end, visit));
    }
  }
  return absl::OkStatus();
}

}  // namespace

ArrayRegion WholeRegion(std::span<const int64_t> shape) {
  ArrayRegion region;
  for (const int64_t extent : shape) region.push_back({{0, extent}});
  return region;
}

bool FitsShape(const ArrayRegion& region, std::span<const int64_t> shape) {
  const auto fits = [](std::vector<IndexRange> ranges, int64_t extent) {
    std::ranges::sort(ranges);
    int64_t reached = 0;
    for (const auto& [begin, end] : ranges) {
      if (begin < 0 || end < begin || end > extent || (begin < reached && begin < end))
        return false;
      if (begin < end) reached = end;
    }
    return true;
  };
  return std::ranges::equal(region, shape, fits);
}

std::vector<int64_t> ShapeOf(const ArrayRegion& region) {
  std::vector<int64_t> shape;
  for (const std::vector<IndexRange>& ranges : region) {
    int64_t& extent = shape.emplace_back(0);
    for (const auto& [begin, end] : ranges) extent += end - begin;
  }
  return shape;
}

int64_t ElementsOf(const ArrayRegion& region) {
  const std::vector<int64_t> shape = ShapeOf(region);
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

bool Overlap(const ArrayRegion& a, const ArrayRegion& b) {
  return std::ranges::equal(a, b, [](const auto& ours, const auto& theirs) {
    return !CommonIndices(ours, theirs).empty();
  });
}

absl::Status ForEachCommonRun(const ArrayRegion& wanted, int64_t begin, int64_t end,
                              const ArrayRegion& stored,
                              absl::FunctionRef<absl::Status(const CommonRun&)> visit) {
  const std::vector<int64_t> ours = ShapeOf(wanted);
  const std::vector<int64_t> theirs = ShapeOf(stored);
  // The last dimensions that both have alike are not walked, but make the runs longer.
  std::vector<CommonAxis> axes;
  int64_t wanted_stride = 1;
  int64_t stored_stride = 1;
  for (size_t d = wanted.size(); d-- > 0;) {
    std::vector<CommonRun> runs = CommonIndices(wanted[d], stored[d]);
    if (runs.empty()) return absl::OkStatus();
    if (!axes.empty() || wanted[d] != stored[d]) {
      axes.insert(axes.begin(), {std::move(runs), wanted_stride, stored_stride});
    }
    wanted_stride *= ours[d];
    stored_stride *= theirs[d];
  }
  if (axes.empty()) axes.push_back({{{0, 0, 1}}, wanted_stride, stored_stride});
  return WalkAxes(axes, 0, 0, begin, end, visit);
}

}  // namespace shardline
