#ifndef SHARDLINE_ZERO_CHECKPOINT_MEMORY_STORE_H_
#define SHARDLINE_ZERO_CHECKPOINT_MEMORY_STORE_H_

#include <optional>
#include <string>
#include <utility>

#include "zero/checkpoint/checkpoint_store.h"

namespace shardline {

// A checkpoint in one MemoryFile on each rank, which replaces the one that those had. So a caller
// that must always have a whole one takes turns between two files.
//
//   1. Every rank drops its file's index, and puts its shard file in it.
//   2. It sends that to its mirror, and takes in those of its sources.
//   3. Once all have, it writes the index, with the manifest. This is the commit.
class MemoryStore final : public CheckpointStore {
 public:
  MemoryStore(CheckpointTarget target, CheckpointStorage storage)
      : target_(std::move(target)), storage_(std::move(storage)) {}

  absl::Status Start() override { return absl::OkStatus(); }
  absl::Status Begin(const PieceMap& map, Device* device, Lockstep& ranks) override;
  absl::Status Finish(Manifest& manifest, const PieceMap& map, FillPiece fill,
                      Lockstep& ranks) override;

  absl::StatusOr<std::optional<Offer>> Look() override;
  std::string PathOf(const std::string& tag) const override { return tag; }
  OpenStoredFile FilesOf(const std::string& tag) override;
  uint64_t Place(int rank) const override { return rank; }

 private:
  // Fills `data` with this rank's pieces and their checksums.
  absl::Status Fill(const Manifest& manifest, const PieceMap& map, FillPiece fill,
                    const Buffer& data, Lockstep& ranks) const;

  const CheckpointTarget target_;
  const CheckpointStorage storage_;
  Buffer pinned_;  // What a GPU's shards pass through.
  MemoryIndex index_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_MEMORY_STORE_H_
