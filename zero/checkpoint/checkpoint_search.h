#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_SEARCH_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_SEARCH_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "comm/health/lockstep.h"
#include "zero/checkpoint/checkpoint_reader.h"
#include "zero/checkpoint/checkpoint_store.h"

namespace shardline {

// Collective. Opens the checkpoint at `target`, or returns null if no rank has that tag, or the
// file `latest`. In a directory that all ranks share, only what rank 0 sees there counts.
//
// Where the ranks see different files, the newest manifest counts. They verify all their copies,
// and the result is DataLoss if a file has no good one. The reader then gets other ranks' files
// through `background`. Nothing else may use that channel until the first rank drops its reader,
// which ends such reads on all.
absl::StatusOr<std::unique_ptr<CheckpointReader>> FindCheckpoint(const CheckpointTarget& target,
                                                                 const CheckpointStorage& storage,
                                                                 Lockstep& ranks,
                                                                 Channel* background = nullptr);

// For one rank. `path` is a tag's directory, or one with `latest`.
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenCheckpoint(const std::string& path,
                                                                 const CheckpointStorage& storage);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_SEARCH_H_
