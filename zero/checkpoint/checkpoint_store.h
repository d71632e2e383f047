#ifndef SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_STORE_H_
#define SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_STORE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "comm/health/lockstep.h"
#include "core/device/device.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/checkpoint_storage.h"
#include "zero/checkpoint/piece_map.h"
#include "zero/checkpoint/piece_writer.h"
#include "zero/checkpoint/stored_file.h"

namespace shardline {

class MemoryFile;

// Where a checkpoint is, or is to be: a tag in a directory, or a generation in memory.
struct CheckpointTarget {
  std::string directory;  // Ranks may know it by different paths.
  std::string tag;        // A search in a directory takes an empty one for that in `latest`.
  bool latest = true;     // Whether the file `latest` is to name it.
  // Each host may have a directory of its own.
  bool node_local = false;
  // If positive, a save leaves only so many tags of its kind. See rotation.h.
  int keep = 0;

  // If it is set, it takes the place of the directory.
  std::shared_ptr<MemoryFile> memory;
  // The same on the ranks that would lose their memory together.
  int64_t host = 0;
};

// What lies under the writer and the reader. It keeps a manifest and a file for each rank, and an
// object serves one save or one search. Where the ranks do not all see the same files, each file
// has a second copy on another host.
class CheckpointStore {
 public:
  // A manifest that a rank has found by itself.
  struct Offer {
    std::string tag;
    std::string manifest;
    int64_t time = 0;  // Of several, the newest counts.
  };

  virtual ~CheckpointStore() = default;

  // It comes before any other call.
  virtual absl::Status Start() = 0;

  // Collective. Finds out what can be known of a save before its data is read. `device` may be
  // null.
  virtual absl::Status Begin(const PieceMap& map, Device* device, Lockstep& ranks) = 0;
  // Collective, and may come on another thread and channel. Writes the files, and commits them with
  // `manifest`, which lacks them. After an error there is the old checkpoint or the new.
  virtual absl::Status Finish(Manifest& manifest, const PieceMap& map, FillPiece fill,
                              Lockstep& ranks) = 0;

  // What this rank has of the target, if anything.
  virtual absl::StatusOr<std::optional<Offer>> Look() = 0;
  // What messages call the tag.
  virtual std::string PathOf(const std::string& tag) const = 0;
  // It comes after Look, if this rank looks. The result may outlive the store.
  virtual OpenStoredFile FilesOf(const std::string& tag) = 0;
  // The same on ranks that have the same files.
  virtual uint64_t Place(int rank) const = 0;
};

std::unique_ptr<CheckpointStore> MakeStore(CheckpointTarget target, CheckpointStorage storage);

// For the stores. A save has a random id, which is in the names of its files.
constexpr size_t kSaveIdLength = 16;
constexpr std::string_view kShardPrefix = "shard-";
std::string DrawSaveId();
std::string ShardFileName(std::string_view id, int rank);

// Collective. Adds each rank's `own` to the files of `manifest`, and returns its text on rank 0.
absl::StatusOr<std::string> CompleteManifest(Manifest& manifest, const Manifest::File& own,
                                             Lockstep& ranks);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_CHECKPOINT_STORE_H_
