#ifndef SHARDLINE_ZERO_WEIGHTS_INIT_STORE_H_
#define SHARDLINE_ZERO_WEIGHTS_INIT_STORE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "aio/io.h"
#include "comm/collective/channel.h"
#include "comm/collective/group.h"
#include "core/device/buffer.h"
#include "core/device/host_memory.h"
#include "zero/tiers/swap_file.h"

namespace shardline {

// One rank's shards of a model that is being built. An engine's layout is fixed, whereas here
// weights come and go. They are plain bytes in host memory, under numbers that the caller chooses.
//
// All ranks must make the calls marked "collective" in the same order. A failure of one rank's
// memory or disk fails all. Not thread-safe.
class InitStore {
 public:
  // Without an `io`, shards stay in memory. Those of less than a page always do.
  struct Disk {
    std::unique_ptr<Io> io;
    std::string directory;
  };

  // Collective.
  static absl::StatusOr<std::unique_ptr<InitStore>> Create(std::unique_ptr<Channel> channel,
                                                           FailGroup fail, Disk disk);

  // Collective. Stores rank 0's `whole`, and reads no other rank's. The first write of a number
  // fixes its name and size.
  absl::Status Write(int64_t number, const std::string& name, const Buffer& whole);
  // Collective. The result is the caller's own.
  absl::StatusOr<Buffer> Read(int64_t number);
  // Frees this rank's shard, if there is one. Each rank may do so in its own time.
  absl::Status Drop(int64_t number);

  // For the caller's own collectives, which take their turn among the store's.
  Channel& channel() { return *channel_; }

  // As Io::TakeNotices.
  std::vector<std::string> TakeNotices();
  // Of this rank's shards.
  int64_t bytes_in_memory() const;
  int64_t bytes_on_disk() const;

 private:
  struct Weight {
    std::string label;
    int64_t bytes = 0;
    // The same on all ranks. The last shards are shorter, or empty.
    int64_t shard_bytes = 0;
    bool on_disk = false;
    Buffer memory;
    std::unique_ptr<SwapFile::Region> region;

    int64_t Owned(int rank) const;
  };

  InitStore(std::unique_ptr<Channel> channel, FailGroup fail, std::unique_ptr<Io> io);

  absl::Status OpenSwapFile(const std::string& directory);
  absl::StatusOr<Weight> AllocateShard(std::string label, int64_t bytes);
  absl::Status Scatter(const Weight& weight, const Buffer& whole, int64_t begin, const Buffer& to);
  absl::Status ScatterToDisk(const Weight& weight, const Buffer& whole);
  absl::StatusOr<Buffer> ReadOwnShard(const Weight& weight);
  // Tells the other ranks of an error that only this one has seen.
  absl::Status FailGroupOnError(const absl::Status& status);

  const std::unique_ptr<Channel> channel_;
  const FailGroup fail_;
  const std::unique_ptr<Io> io_;
  std::unique_ptr<SwapFile> file_;
  Buffer staging_;
  HostAllocator allocator_;
  absl::flat_hash_map<int64_t, Weight> weights_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_WEIGHTS_INIT_STORE_H_
