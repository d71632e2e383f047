#ifndef SHARDLINE_ZERO_TIERS_MOVER_H_
#define SHARDLINE_ZERO_TIERS_MOVER_H_

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/device/buffer.h"
#include "core/device/kernels.h"
#include "core/device/stream.h"
#include "zero/tiers/location.h"
#include "zero/tiers/swap_file.h"

namespace shardline {

// Copies between the device and the tier where an array rests.
//
// What is on disk passes through a ring of pinned chunks, so that copies overlap the I/O. Its reads
// and writes happen in the order of the calls. In memory, ordering the streams is the caller's job.
//
// A chunk is free when the stream that used it has got that far. So streams that may wait for other
// ranks in different orders, as those of gathers and reductions do, need different movers.
class Mover {
 public:
  struct Move {
    Location stored;
    char* device;
  };

  // For memory alone.
  explicit Mover(Kernels& kernels) : kernels_(kernels) {}
  // `stream` is one of the host's, and does the I/O. A chunk must hold a block of any region.
  Mover(Kernels& kernels, const SwapFile& disk, std::unique_ptr<Stream> stream,
        const std::vector<Buffer>& chunks);

  // The device's memory is written or read on `stream`.
  void Load(Stream& stream, std::span<const Move> moves);
  void Save(Stream& stream, std::span<const Move> moves);
  void Load(Stream& stream, const Location& from, void* to) {
    Load(stream, std::array{Move{from, static_cast<char*>(to)}});
  }
  void Save(Stream& stream, void* from, const Location& to) {
    Save(stream, std::array{Move{to, static_cast<char*>(from)}});
  }

  // Holds later reads and writes of the disk back until `event`.
  void After(EventPtr event);
  // Makes `stream` wait until all that was saved to disk is written.
  void Finish(Stream& stream);
  // Waits until its reads and writes have ended or failed.
  void Synchronize();

 private:
  struct Chunk {
    Buffer memory;
    EventPtr free;
  };

  // What passes through one chunk.
  struct Batch {
    Chunk* chunk;
    std::vector<SwapFile::Transfer> transfers;
    std::vector<char*> device;  // For each transfer.
  };

  std::vector<Batch> Pack(std::span<const Move> moves);

  Kernels& kernels_;
  const SwapFile* const disk_ = nullptr;
  std::vector<Chunk> chunks_;
  size_t next_ = 0;
  const std::unique_ptr<Stream> stream_;  // Last, so that its work ends before the rest goes.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_TIERS_MOVER_H_
