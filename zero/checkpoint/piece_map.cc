#include "zero/checkpoint/piece_map.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_format.h"

namespace shardline {
namespace {

// A bound without a partner makes a range that fits nothing.
std::vector<IndexRange> PairsOf(const Manifest::Ranges& ranges) {
  std::vector<IndexRange> pairs;
  for (int i = 0; i < ranges.bounds_size(); i += 2) {
    pairs.emplace_back(ranges.bounds(i), i + 1 < ranges.bounds_size() ? ranges.bounds(i + 1) : -1);
  }
  return pairs;
}

// It joins a range to the one before, if it can.
void AppendRange(Manifest::Ranges& ranges, int64_t begin, int64_t end) {
  auto& bounds = *ranges.mutable_bounds();
  if (begin == end) return;
  if (!bounds.empty() && *bounds.rbegin() == begin) {
    bounds.RemoveLast();
  } else {
    bounds.Add(begin);
  }
  bounds.Add(end);
}

}  // namespace

ArrayRegion IndicesOf(const Manifest::Region& region) {
  ArrayRegion indices;
  for (const Manifest::Ranges& ranges : region.dimensions()) indices.push_back(PairsOf(ranges));
  return indices;
}

Manifest::Region ToProto(const StoredRegion& region) {
  Manifest::Region proto;
  for (const std::vector<IndexRange>& ranges : region.indices) {
    Manifest::Ranges& dimension = *proto.add_dimensions();
    for (const auto& [begin, end] : ranges) AppendRange(dimension, begin, end);
  }
  proto.set_piece_elements(region.piece_elements);
  for (const int file : region.files) AppendRange(*proto.mutable_files(), file, file + 1);
  return proto;
}

void CutTable::Assign(Manifest::Array& array, std::span<const StoredRegion> regions) {
  Manifest::Cut cut;
  for (const StoredRegion& region : regions) {
    if (ElementsOf(region.indices) > 0) *cut.add_regions() = ToProto(region);
  }
  const auto [found, is_new] = places_.emplace(cut.SerializeAsString(), manifest_.cuts_size());
  if (is_new) *manifest_.add_cuts() = std::move(cut);
  array.set_cut(found->second);
}

absl::Status PieceMap::Expand(const Manifest::Cut& given, const Manifest::Array& array, int files,
                              Cut& cut) {
  auto outside = absl::InvalidArgumentError("pieces outside the files");
  cut.regions.clear();
  cut.pieces.clear();
  cut.shape.assign(array.shape().begin(), array.shape().end());
  int64_t covered = 0;
  for (const Manifest::Region& proto : given.regions()) {
    StoredRegion region = {IndicesOf(proto), proto.piece_elements(), {}};
    if (!FitsShape(region.indices, cut.shape) || ElementsOf(region.indices) == 0) {
      return absl::InvalidArgumentError("a region that does not fit its shape");
    }
    for (const StoredRegion& earlier : cut.regions) {
      if (Overlap(earlier.indices, region.indices)) {
        return absl::InvalidArgumentError("regions that overlap");
      }
    }
    int64_t left = ElementsOf(region.indices);
    covered += left;
    if (region.piece_elements <= 0 || region.piece_elements > kMostArrayBytes) return outside;
    for (const auto& [begin, end] : PairsOf(proto.files())) {
      if (begin < 0 || end < begin || end > files) return outside;
      for (auto file = static_cast<int>(begin); file < end; ++file) {
        if (left == 0) return absl::InvalidArgumentError("more files than pieces");
        const Piece piece = {cut.regions.size(), std::min(left, region.piece_elements)};
        if (!cut.pieces.emplace(file, piece).second) {
          return absl::InvalidArgumentError("two pieces in one file");
        }
        region.files.push_back(file);
        left -= piece.elements;
      }
    }
    if (left > 0) return outside;
    cut.regions.push_back(std::move(region));
  }
  if (covered == ElementsOf(array)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("regions that leave out ",
                                                 ElementsOf(array) - covered, " of its ",
                                                 ElementsOf(array), " elements"));
}

absl::StatusOr<PieceMap> PieceMap::Create(const Manifest& manifest, int files) {
  PieceMap map;
  map.cuts_.resize(manifest.cuts_size());
  std::set<std::string_view> keys;
  int64_t bytes = 0;
  for (const Manifest::Array& array : manifest.arrays()) {
    const auto invalid = [&](const auto&... what) {
      return absl::InvalidArgumentError(absl::StrCat("'", array.key(), "' ", what...));
    };
    SHARDLINE_RETURN_IF_ERROR(CheckArray(array));
    bytes += ElementsOf(array) * ItemBytes(array);
    if (!keys.insert(array.key()).second || bytes > kMostArrayBytes) {
      return invalid("is one too many");
    }
    if (array.cut() < 0 || array.cut() >= manifest.cuts_size()) return invalid("has no cut");
    Cut& cut = map.cuts_[array.cut()];
    if (cut.item_bytes == 0 || !std::ranges::equal(cut.shape, array.shape())) {
      const absl::Status status = Expand(manifest.cuts(array.cut()), array, files, cut);
      if (!status.ok()) return invalid("has ", status.message());
    }
    cut.item_bytes += ItemBytes(array);
  }
  map.data_bytes_.resize(files);
  for (const Cut& cut : map.cuts_) {
    for (const auto& [file, piece] : cut.pieces) {
      map.data_bytes_[file] += piece.elements * cut.item_bytes;
    }
  }
  return map;
}

int64_t PieceMap::PieceBytes(const Manifest::Array& array, int file) const {
  const std::map<int, Piece>& pieces = cuts_[array.cut()].pieces;
  const auto found = pieces.find(file);
  return found == pieces.end() ? 0 : found->second.elements * ItemBytes(array);
}

std::vector<int64_t> PieceMap::PieceShape(const Manifest::Array& array, int file) const {
  const Piece& piece = cuts_[array.cut()].pieces.at(file);
  const StoredRegion& region = RegionsOf(array)[piece.region];
  return region.files.size() == 1 ? ShapeOf(region.indices) : std::vector{piece.elements};
}

}  // namespace shardline
