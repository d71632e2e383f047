#ifndef SHARDLINE_ZERO_CHECKPOINT_PIECE_MAP_H_
#define SHARDLINE_ZERO_CHECKPOINT_PIECE_MAP_H_

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/regions.h"

namespace shardline {

// A Manifest::Region, with the file of each piece.
struct StoredRegion {
  ArrayRegion indices;
  int64_t piece_elements = 0;
  std::vector<int> files;
};

ArrayRegion IndicesOf(const Manifest::Region& region);
Manifest::Region ToProto(const StoredRegion& region);

// Gives arrays their cuts, so that a manifest has each cut only once.
class CutTable {
 public:
  explicit CutTable(Manifest& manifest) : manifest_(manifest) {}

  void Assign(Manifest::Array& array, std::span<const StoredRegion> regions);

 private:
  Manifest& manifest_;
  std::map<std::string, int> places_;
};

// Which file has what of a manifest's arrays.
class PieceMap {
 public:
  // Returns InvalidArgument unless CheckArray accepts every array, no key is there twice, and each
  // element lies exactly once in one of `files` files.
  static absl::StatusOr<PieceMap> Create(const Manifest& manifest, int files);

  // These need one of the manifest's arrays.
  const std::vector<StoredRegion>& RegionsOf(const Manifest::Array& array) const {
    return cuts_[array.cut()].regions;
  }
  // 0 if the file has no piece of it.
  int64_t PieceBytes(const Manifest::Array& array, int file) const;
  // Of a piece that the file has: its region's shape if it is all of that, and otherwise flat.
  std::vector<int64_t> PieceShape(const Manifest::Array& array, int file) const;

  // The size of all pieces in the file.
  int64_t DataBytes(int file) const { return data_bytes_[file]; }

 private:
  struct Piece {
    size_t region;
    int64_t elements;
  };

  struct Cut {
    std::vector<StoredRegion> regions;
    std::map<int, Piece> pieces;  // By file.
    std::vector<int64_t> shape;   // Of the last array that it was found to fit.
    int64_t item_bytes = 0;       // Summed over its arrays.
  };

  // The error goes after "it has".
  static absl::Status Expand(const Manifest::Cut& given, const Manifest::Array& array, int files,
                             Cut& cut);

  std::vector<Cut> cuts_;
  std::vector<int64_t> data_bytes_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_PIECE_MAP_H_
