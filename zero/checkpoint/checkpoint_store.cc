#include "zero/checkpoint/checkpoint_store.h"

#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/base/status_macros.h"
#include "zero/checkpoint/checkpoint_format.h"
#include "zero/checkpoint/directory_store.h"
#include "zero/checkpoint/memory_store.h"

namespace shardline {

std::unique_ptr<CheckpointStore> MakeStore(CheckpointTarget target, CheckpointStorage storage) {
  if (target.memory != nullptr) {
    return std::make_unique<MemoryStore>(std::move(target), std::move(storage));
  }
  return std::make_unique<DirectoryStore>(std::move(target), std::move(storage));
}

std::string DrawSaveId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

std::string ShardFileName(std::string_view id, int rank) {
  return absl::StrFormat("%s%s-%05d.safetensors", kShardPrefix, id, rank);
}

absl::StatusOr<std::string> CompleteManifest(Manifest& manifest, const Manifest::File& own,
                                             Lockstep& ranks) {
  SHARDLINE_ASSIGN_OR_RETURN(const auto files, ranks.Gather(own.SerializeAsString()));
  absl::Status status;
  for (const std::string& file : files) {
    if (!manifest.add_files()->ParseFromString(file)) {
      status = absl::InternalError("a rank's report is garbled");
    }
  }
  SHARDLINE_RETURN_IF_ERROR(ranks.Agree(status));
  return ranks.rank() == 0 ? EncodeManifest(manifest) : "";
}

}  // namespace shardline
