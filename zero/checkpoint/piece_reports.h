#ifndef SHARDLINE_ZERO_CHECKPOINT_PIECE_REPORTS_H_
#define SHARDLINE_ZERO_CHECKPOINT_PIECE_REPORTS_H_

#include <cstdint>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/regions.h"

// Makes a manifest of what each rank says that it will write. No rank needs to know the mesh.

namespace shardline {

// What one rank writes of one array.
struct OwnPiece {
  Manifest::Array array;  // Without a cut.
  ArrayRegion region;     // Empty for all of the array.
  // The flattened region is cut into pieces of this length, or is one piece if it is 0.
  int64_t piece_elements = 0;
  int place = 0;  // A piece beyond the region's end is nothing.
};

// Returns the piece's size, or InvalidArgument for an array or a region that cannot be.
absl::StatusOr<int64_t> BytesOf(const OwnPiece& piece);

// A rank's report. It has a few bytes for each piece, and a share of the regions' descriptions.
absl::StatusOr<std::string> ReportPieces(std::span<const OwnPiece> pieces);

// The arrays and cuts of a checkpoint whose file i has the pieces of report i. Returns
// InvalidArgument unless those are every element once. `job_rank` names the ranks in errors.
absl::StatusOr<Manifest> MergeReports(std::span<const std::string> reports,
                                      absl::FunctionRef<int(int)> job_rank);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_PIECE_REPORTS_H_
