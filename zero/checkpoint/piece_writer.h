#ifndef SHARDLINE_ZERO_CHECKPOINT_PIECE_WRITER_H_
#define SHARDLINE_ZERO_CHECKPOINT_PIECE_WRITER_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "aio/io.h"
#include "comm/health/lockstep.h"
#include "core/base/math.h"
#include "core/device/buffer.h"
#include "core/device/device.h"
#include "zero/checkpoint/checkpoint.pb.h"
#include "zero/checkpoint/piece_map.h"

namespace shardline {

// The most of a piece that is filled at once, so that it is hashed from the cache. A GPU and the
// disk tier still get requests of a fair size.
constexpr int64_t kSliceBytes = kMiB;
// No sync may take so long that it looks like a stall, nor the page cache fill the host.
constexpr int64_t kMostCachedBytes = 256 * kMiB;

// Writes bytes of this rank's piece of an array, from `offset` in the piece, to host memory.
// Offsets are multiples of kChecksumBlockBytes, and a page after `to` may be overwritten.
using FillPiece =
    absl::FunctionRef<absl::Status(const Manifest::Array&, int64_t offset, const Buffer& to)>;

// Writes one rank's file of a checkpoint. Its pieces stream through a ring of chunks, so that
// filling and hashing one overlaps the writing of the others.
class PieceWriter {
 public:
  // Creates the file, empty. The ring is pinned for `device`, which may be null.
  static absl::StatusOr<std::unique_ptr<PieceWriter>> Create(Io& io, const std::string& path,
                                                             int64_t ring_bytes, Device* device);

  // Writes the pieces of file `ranks.rank()`, and makes them and the file's name durable.
  absl::StatusOr<Manifest::File> Write(const Manifest& manifest, const PieceMap& map,
                                       FillPiece fill, Lockstep& ranks);

 private:
  static constexpr int kChunks = 8;

  struct Chunk {
    Buffer memory;
    EventPtr written;
  };

  explicit PieceWriter(Io& io) : io_(io) {}

  absl::Status Stream(const Manifest& manifest, const PieceMap& map, FillPiece fill,
                      Lockstep& ranks);
  // Writes the first `bytes` of the chunk, and carries the rest to the next.
  absl::Status Advance(int64_t bytes);
  void Hash(int64_t until);

  Io& io_;
  std::string name_;
  std::shared_ptr<File> file_;
  int64_t chunk_bytes_ = 0;
  std::vector<Chunk> chunks_;  // The first is being filled.
  int64_t filled_ = 0;
  int64_t hashed_ = 0;
  int64_t end_ = 0;  // Of what has gone to the file.
  int64_t synced_ = 0;
  std::vector<uint64_t> table_;
};

// Writes `bytes` at `offset`, and waits for that.
absl::Status WriteBytes(Io& io, std::shared_ptr<File> file, int64_t offset,
                        std::span<const char> bytes);

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_PIECE_WRITER_H_
