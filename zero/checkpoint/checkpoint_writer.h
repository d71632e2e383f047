#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_WRITER_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_WRITER_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/io.h"
#include "comm/health/lockstep.h"
#include "core/device/device.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/checkpoint_storage.h"
#include "zero/checkpoint/piece_map.h"
#include "zero/checkpoint/piece_reports.h"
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
//   1. Rank 0 gathers what the ranks will write, and sends them the manifest that it makes of that.
//      It draws an id, which is in the name of every file of this save. Their home is the tag's
//      directory if that exists, and a hidden one otherwise.
//   2. Every rank looks for rank 0's empty file there, and creates its own.
//   3. Every rank writes and syncs its file.
//   4. Rank 0 writes and syncs the manifest, renames it into place, and syncs the home.
//   5. It renames a hidden home to the tag, and syncs the directory above. This or the rename
//      before it is the commit.
//   6. It replaces `latest` in the same way, and removes the home's files that have other ids.
class CheckpointWriter {
 public:
  // Collective. Steps 1 and 2. The ranks' `pieces` must have every element of their arrays once.
  // Rank 0's `loss_scale` counts.
  static absl::StatusOr<std::unique_ptr<CheckpointWriter>> Begin(
      CheckpointTarget target, std::span<const OwnPiece> pieces,
      const std::optional<Manifest::LossScale>& loss_scale, const CheckpointStorage& storage,
      Device* device, Lockstep& ranks);

  // Sets Manifest.steps, before Finish.
  void set_steps(uint32_t steps) { manifest_.set_steps(steps); }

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
  absl::Status WriteManifest(const std::vector<std::string>& files);
  absl::Status Commit(Lockstep& ranks);
  // Removes the home's files of this save, or those of all others. What fails is left to the next.
  void RemoveFiles(bool this_save, Lockstep& ranks);
  // For rank 0, and only while it knows that nothing is committed.
  absl::Status RollBack(absl::Status cause, int rank);

  const CheckpointTarget target_;
  const std::shared_ptr<SystemCalls> calls_;
  Manifest manifest_;  // It gets its files last, and only on rank 0.
  PieceMap map_;
  std::string id_;
  bool hidden_ = false;
  std::vector<std::string> new_directories_;
  std::unique_ptr<Io> io_;
  std::unique_ptr<PieceWriter> pieces_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_WRITER_H_
