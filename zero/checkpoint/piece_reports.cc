#include "zero/checkpoint/piece_reports.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/coded_arrays.h"
#include "zero/checkpoint/piece_map.h"

namespace shardline {
namespace {

constexpr int kNoFile = -1;

StoredRegion RegionOf(const OwnPiece& piece) {
  ArrayRegion indices = piece.region.empty() ? WholeRegion(piece.array.shape()) : piece.region;
  const int64_t most = std::max<int64_t>(ElementsOf(indices), 1);
  return {std::move(indices),
          piece.piece_elements == 0 ? most : std::min(piece.piece_elements, most),
          {}};
}

// An empty region has one too, so that some rank describes its array.
int64_t CountPieces(const StoredRegion& region) {
  return std::max<int64_t>(CeilDiv(ElementsOf(region.indices), region.piece_elements), 1);
}

// What all ranks must say alike of an array.
std::string FormOf(Manifest::Array array) {
  array.clear_steps();
  return array.SerializeAsString();
}

// The regions that the reports describe, and the ranks that have their pieces.
class ReportMerger {
 public:
  ReportMerger(int ranks, absl::FunctionRef<int(int)> job_rank)
      : ranks_(ranks), job_rank_(job_rank) {}

  absl::Status Describe(int rank, uint64_t fingerprint, const PieceReport::Description& given) {
    const auto [found, is_new] = arrays_.try_emplace(given.array().key());
    Merged& merged = found->second;
    if (is_new) merged = {given.array(), rank};
    if (FormOf(merged.array) != FormOf(given.array())) {
      return Unfit(merged, "has one shape or dtype on rank ", job_rank_(merged.rank),
                   " and another on rank ", job_rank_(rank));
    }
    merged.array.set_steps(std::max(merged.array.steps(), given.array().steps()));
    if (!regions_.try_emplace(fingerprint, &merged, merged.regions.size()).second) {
      return absl::OkStatus();
    }
    StoredRegion& region =
        merged.regions.emplace_back(IndicesOf(given.region()), given.region().piece_elements());
    if (CountPieces(region) > ranks_) return Unfit(merged, "has more pieces than there are ranks");
    region.files.assign(CountPieces(region), kNoFile);
    return absl::OkStatus();
  }

  absl::Status Place(int rank, uint64_t fingerprint, int place) {
    const auto found = regions_.find(fingerprint);
    if (found == regions_.end()) {
      return absl::InvalidArgumentError(absl::StrCat("the parameters that rank ", job_rank_(rank),
                                                     " saves are not those of the other ranks"));
    }
    auto& [merged, index] = found->second;
    if (!merged->is_listed) order_.push_back(merged);
    merged->is_listed = true;
    StoredRegion& region = merged->regions[index];
    const int earlier = std::exchange(region.files[place], rank);
    if (earlier == kNoFile || ElementsOf(region.indices) == 0) return absl::OkStatus();
    return Unfit(*merged, "is there twice: rank ", job_rank_(earlier), " and rank ",
                 job_rank_(rank), " have the same elements under that name");
  }

  absl::StatusOr<Manifest> Finish() {
    Manifest manifest;
    CutTable cuts(manifest);
    for (Merged* merged : order_) {
      for (const StoredRegion& region : merged->regions) {
        if (std::ranges::count(region.files, kNoFile) > 0) {
          return Unfit(*merged, "is saved by rank ", job_rank_(merged->rank),
                       ", but not by all ranks that have a shard of it");
        }
      }
      // Which rank describes a region is a matter of chance, and equal cuts must look equal.
      std::ranges::sort(merged->regions, {}, &StoredRegion::indices);
      cuts.Assign(*manifest.add_arrays() = merged->array, merged->regions);
      // No rank could describe its scales, whose place depends on the other ranks' regions.
      if (CodedTypeOf(merged->array).has_value()) {
        const ScalesArray scales = MakeScales(merged->array, merged->regions);
        cuts.Assign(*manifest.add_arrays() = scales.array, scales.regions);
      }
    }
    SortArrays(manifest);
    SHARDLINE_RETURN_IF_ERROR(PieceMap::Create(manifest, ranks_).status());
    return manifest;
  }

 private:
  struct Merged {
    Manifest::Array array;
    int rank = 0;  // The first that has described it.
    bool is_listed = false;
    std::vector<StoredRegion> regions;
  };

  template <typename... Text>
  static absl::Status Unfit(const Merged& merged, const Text&... why) {
    return absl::InvalidArgumentError(absl::StrCat("'", merged.array.key(), "' ", why...));
  }

  int ranks_;
  absl::FunctionRef<int(int)> job_rank_;
  std::map<std::string, Merged> arrays_;
  std::unordered_map<uint64_t, std::pair<Merged*, size_t>> regions_;  // By fingerprint.
  std::vector<Merged*> order_;                                        // As the ranks list them.
};

}  // namespace

absl::StatusOr<int64_t> BytesOf(const OwnPiece& piece) {
  SHARDLINE_RETURN_IF_ERROR(CheckArray(piece.array));
  if ((!piece.region.empty() && !FitsShape(piece.region, piece.array.shape())) ||
      piece.piece_elements < 0 || piece.place < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", piece.array.key(), "' has a region that does not fit its shape"));
  }
  const StoredRegion region = RegionOf(piece);
  if (piece.place >= CountPieces(region)) return 0;
  const int64_t left = ElementsOf(region.indices) - piece.place * region.piece_elements;
  return std::min(left, region.piece_elements) * ItemBytes(piece.array);
}

absl::StatusOr<std::string> ReportPieces(std::span<const OwnPiece> pieces) {
  PieceReport report;
  for (const OwnPiece& piece : pieces) {
    SHARDLINE_RETURN_IF_ERROR(BytesOf(piece).status());
    const StoredRegion region = RegionOf(piece);
    if (piece.place >= CountPieces(region)) continue;
    PieceReport::Description description;
    *description.mutable_array() = piece.array;
    *description.mutable_region() = ToProto(region);
    const uint64_t fingerprint =
        ChecksumOf(FormOf(piece.array) + description.region().SerializeAsString());
    if (std::cmp_equal(fingerprint % CountPieces(region), piece.place)) {
      (*report.mutable_descriptions())[report.places_size()] = std::move(description);
    }
    report.add_fingerprints(fingerprint);
    report.add_places(piece.place);
  }
  return report.SerializeAsString();
}

absl::StatusOr<Manifest> MergeReports(std::span<const std::string> reports,
                                      absl::FunctionRef<int(int)> job_rank) {
  const auto ranks = static_cast<int>(reports.size());
  std::vector<PieceReport> parsed(ranks);
  ReportMerger merger(ranks, job_rank);
  for (int rank = 0; rank < ranks; ++rank) {
    PieceReport& report = parsed[rank];
    if (!report.ParseFromString(reports[rank])) {
      return absl::InternalError("a rank's report is garbled");
    }
    for (const auto& [index, description] : report.descriptions()) {
      SHARDLINE_RETURN_IF_ERROR(merger.Describe(rank, report.fingerprints(index), description));
    }
  }
  for (int rank = 0; rank < ranks; ++rank) {
    const PieceReport& report = parsed[rank];
    for (int i = 0; i < report.places_size(); ++i) {
      SHARDLINE_RETURN_IF_ERROR(merger.Place(rank, report.fingerprints(i), report.places(i)));
    }
  }
  return merger.Finish();
}

}  // namespace shardline
