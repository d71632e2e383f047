#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_WRITER_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_WRITER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/io.h"
#include "comm/health/lockstep.h"
#include "core/device/device.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/checkpoint_storage.h"
#include "zero/checkpoint/piece_writer.h"

namespace shardline {

struct CheckpointTarget {
  std::string directory;  // Ranks may know it by different paths.
  std::string tag;
  bool latest = true;  // Whether the file `latest` is to name it.
};

// Puts one checkpoint in place, whole or not at all. It needs of a file system only that a rename
// is atomic, that a sync is durable, and that a file can be opened elsewhere once it is synced.
//
//   1. Rank 0 draws an id, which is in the name of every file of this save. Their home is the tag's
//      directory if that exists, and a hidden one otherwise.
//   2. Every rank looks for rank 0's empty file there, and creates its own.
//   3. Every rank writes and syncs its file.
//   4. Rank 0 writes and syncs the manifest, renames it into place, and syncs the home.
//   5. It renames a hidden home to the tag, and syncs the directory above. This or the rename
//      before it is the commit.
//   6. It replaces `latest` in the same way, and removes the home's files that have other ids.
class CheckpointWriter {
 public:
  // Collective. Steps 1 and 2. `common` is the same on all ranks, and has no files. The arrays in
  // `own` are whole in this rank's file.
  static absl::StatusOr<std::unique_ptr<CheckpointWriter>> Begin(CheckpointTarget target,
                                                                 Manifest common,
                                                                 std::vector<Manifest::Array> own,
                                                                 const CheckpointStorage& storage,
                                                                 Device* device, Lockstep& ranks);

  // Collective, and may come on another thread and channel. After an error there is the old
  // checkpoint or the new.
  absl::Status Finish(FillPiece fill, Lockstep& ranks);

 private:
  CheckpointWriter(CheckpointTarget target, std::shared_ptr<SystemCalls> calls)
      : target_(std::move(target)), calls_(std::move(calls)) {}

  std::string Path(std::string_view name) const;
  std::string SaveDirectory(std::string_view name = "") const;
  std::string FileOf(int rank) const;

  absl::Status MakeSaveDirectory();
  absl::Status FindSaveDirectory(const Lockstep& ranks);
  absl::Status WriteFile(const std::string& path, std::string_view text);
  absl::Status WriteManifest(const std::vector<std::string>& reports);
  absl::Status Commit(Lockstep& ranks);
  // Removes the home's files of this save, or those of all others. What fails is left to the next.
  void RemoveFiles(bool this_save, Lockstep& ranks);
  // For rank 0, and only while it knows that nothing is committed.
  absl::Status RollBack(absl::Status cause, int rank);

  const CheckpointTarget target_;
  const std::shared_ptr<SystemCalls> calls_;
  Manifest common_;
  Manifest own_;
  std::string id_;
  bool hidden_ = false;
  std::vector<std::string> new_directories_;
  std::unique_ptr<Io> io_;
  std::unique_ptr<PieceWriter> pieces_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_WRITER_H_
