#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_READER_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_READER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "comm/health/lockstep.h"
#include "core/device/buffer.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/checkpoint_storage.h"
#include "zero/checkpoint/piece_map.h"
#include "zero/checkpoint/regions.h"
#include "zero/checkpoint/stored_file.h"

namespace shardline {

// Reads any part of a checkpoint's arrays, and gives out no byte whose checksum it has not seen to
// be right. Errors name the file. Not thread-safe.
class CheckpointReader {
 public:
  // `manifest` is the text of that file, and `path` what errors call its directory. Most callers
  // get their reader from checkpoint_search.h.
  static absl::StatusOr<std::unique_ptr<CheckpointReader>> Create(std::string path,
                                                                  const std::string& manifest,
                                                                  OpenStoredFile open,
                                                                  const CheckpointStorage& storage);

  // Of the tag's directory.
  const std::string& path() const { return path_; }
  int version() const { return version_; }
  const Manifest& manifest() const { return manifest_; }
  // Null if there is none.
  const Manifest::Array* array(std::string_view key) const;

  // Checks one of `parts` equal parts of the data. Together they cover every byte of every file.
  absl::Status Verify(int part, int parts, Lockstep& ranks);
  // Checks all of one file.
  absl::Status VerifyFile(int file, Lockstep& ranks);
  // The size that a file must have.
  int64_t FileBytes(int file) const;
  // From now on it reads these files, which have been verified. So Verify has nothing left to do.
  void UseVerified(OpenStoredFile open);

  // Fills `to` with the flat elements of `region` from `first` on, however the array is cut. It is
  // one of the manifest's, and an empty `region` is all of it. An encoded array gives fp32
  // values, or Unimplemented if its encoding is unknown.
  absl::Status Read(const Manifest::Array& array, const ArrayRegion& region, int64_t first,
                    std::span<char> to);
  // Only opens the files that Read would need for `count` elements.
  absl::Status OpenFilesOf(const Manifest::Array& array, const ArrayRegion& region, int64_t first,
                           int64_t count);

 private:
  // Of a file that has been checked against the manifest.
  struct Index {
    std::vector<int64_t> starts;  // Of each array's piece in the data, and then the data's end.
    std::vector<uint64_t> table;
  };

  // Bytes of a file's data, and where they belong among those that were asked for.
  struct Extent {
    int file;
    int64_t begin;
    int64_t end;
    int64_t place;
  };

  CheckpointReader() = default;

  std::string PathOf(int file) const;
  absl::StatusOr<std::shared_ptr<StoredFile>> OpenFile(int file);
  absl::StatusOr<const Index*> IndexOf(int file);
  // Gives the array of an encoded one's scales.
  absl::StatusOr<const Manifest::Array*> ScalesOf(const Manifest::Array& array) const;
  absl::Status Decode(const Manifest::Array& array, const ArrayRegion& region, int64_t first,
                      std::span<char> to);
  // For the elements as they are stored.
  absl::Status ForEachExtent(const Manifest::Array& array, const ArrayRegion& region, int64_t first,
                             int64_t count, absl::FunctionRef<absl::Status(const Extent&)> visit);
  // Reads and checks each block once, however many of the extents lie in it. They may overlap.
  absl::Status Scatter(std::vector<Extent>& extents, char* to);
  // Shows `visit` the file's data from `begin` to `end`, in order.
  absl::Status Stream(int file, int64_t begin, int64_t end,
                      absl::FunctionRef<absl::Status(std::span<const char>)> visit);

  int64_t window_bytes_ = 0;
  std::string path_;
  int version_ = 0;
  Manifest manifest_;
  PieceMap map_;
  std::map<std::string_view, int> places_;
  std::map<int, Index> indices_;
  OpenStoredFile open_file_;
  bool is_verified_ = false;
  std::map<int, std::shared_ptr<StoredFile>> open_;
  Buffer windows_;  // Two: one is read while the other is checked.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_READER_H_
