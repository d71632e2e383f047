#ifndef SHARDLINE_ZERO_CHECKPOINT_DIRECTORY_STORE_H_
#define SHARDLINE_ZERO_CHECKPOINT_DIRECTORY_STORE_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "aio/io.h"
#include "zero/checkpoint/checkpoint_store.h"

namespace shardline {

// Checkpoints in a directory that all ranks share, or in one on each host. It needs of a file
// system only that a rename is atomic, that a sync is durable, and that a file can be opened
// elsewhere once it is synced. A directory's *leader* is the first rank that sees it.
//
//   1. Rank 0 draws the save's id. The files' home is the tag's directory if that exists, and a
//      hidden one otherwise.
//   2. Every rank creates its file there, and looks for those of the others to learn its leader.
//      Where the directory must be shared, it first waits to see rank 0's.
//   3. Every rank writes and syncs its file, and any that it gets as a mirror.
//   4. Each leader writes and syncs the manifest, renames it into place, and syncs the home.
//   5. It renames a hidden home to the tag, and syncs the directory above. This or the rename
//      before it is the commit.
//   6. Once all have, it replaces `latest` in the same way.
//   7. Once all have, it removes the home's files that have other ids, and old tags.
class DirectoryStore final : public CheckpointStore {
 public:
  DirectoryStore(CheckpointTarget target, CheckpointStorage storage)
      : target_(std::move(target)), storage_(std::move(storage)), calls_(*storage_.calls) {}

  absl::Status Start() override;
  absl::Status Begin(const PieceMap& map, Device* device, Lockstep& ranks) override;
  absl::Status Finish(Manifest& manifest, const PieceMap& map, FillPiece fill,
                      Lockstep& ranks) override;

  absl::StatusOr<std::optional<Offer>> Look() override;
  std::string PathOf(const std::string& tag) const override;
  OpenStoredFile FilesOf(const std::string& tag) override;
  uint64_t Place(int rank) const override;

  // The tag that the file `latest` names, or nothing if there is no such file.
  absl::StatusOr<std::string> ReadLatest();
  absl::StatusOr<std::string> ReadManifest(const std::string& tag);

 private:
  std::string SaveDirectory(std::string_view name = "") const;
  std::string FileOf(int rank) const { return SaveDirectory(ShardFileName(id_, rank)); }
  std::string Draft() const;

  absl::Status MakeSaveDirectory();
  absl::Status AwaitFirstFile(const Lockstep& ranks);
  absl::StatusOr<int> FindLeader(const Lockstep& ranks) const;
  absl::Status CopyToMirrors(int64_t bytes, Lockstep& ranks);
  absl::Status WriteFile(const std::string& path, std::string_view text);
  absl::Status Commit(bool leads);
  absl::Status WriteLatest();
  // Removes the home's files of this save, or those of all others. What fails is left to the next.
  void RemoveFiles(bool this_save, Lockstep& ranks);
  // Only while this rank knows that nothing is committed.
  absl::Status RollBack(absl::Status cause, int rank);

  const CheckpointTarget target_;
  const CheckpointStorage storage_;
  SystemCalls& calls_;
  std::string id_;
  bool hidden_ = false;
  int leader_ = 0;
  std::vector<std::string> new_directories_;  // Without the home.
  std::shared_ptr<Io> io_;
  std::unique_ptr<PieceWriter> pieces_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_DIRECTORY_STORE_H_
