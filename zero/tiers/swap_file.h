#ifndef SHARDLINE_ZERO_TIERS_SWAP_FILE_H_
#define SHARDLINE_ZERO_TIERS_SWAP_FILE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/file.h"
#include "aio/io.h"
#include "aio/operation.h"
#include "comm/collective/group.h"
#include "core/device/buffer.h"

namespace shardline {

// A nameless file of checksummed regions. It goes when the process does, however that ends.
// Regions start at a page, and so should memory, for the disk to reach it directly.
//
// The other ranks cannot go on without this one's file, so every error after Create also fails the
// group, and is reported as the group's first failure.
class SwapFile {
 public:
  // One array's place in the file. It reads as zeros until it is written.
  struct Region {
    std::string label;  // As in "the first moments of 'fc.weight'".
    int64_t offset = 0;
    int64_t bytes = 0;
    int64_t block_bytes = 0;
    std::vector<uint64_t> checksums;  // For each block. 0 stands for one that was never written.
  };

  // Whole blocks of a region, of which the last may be short. `memory` must have room for `bytes`
  // rounded up to a page.
  struct Transfer {
    Region* region = nullptr;
    int64_t begin = 0;
    int64_t bytes = 0;
    Buffer memory;
  };

  // Creates `directory` if need be. `block_bytes` is a multiple of a page. `io` must outlive it.
  // Errors name this rank by `job_rank`, its number in the job.
  static absl::StatusOr<std::unique_ptr<SwapFile>> Create(Io& io, const std::string& directory,
                                                          int job_rank, int64_t block_bytes,
                                                          FailGroup fail);

  // Takes disk space now, for regions of `bytes` in all. Each takes whole pages.
  absl::Status Reserve(int64_t bytes);
  // Takes reserved space, or reserves more. Neither is thread-safe. The region's blocks have the
  // file's size unless `block_bytes`, a multiple of a page, gives another.
  absl::StatusOr<std::unique_ptr<Region>> Add(std::string label, int64_t bytes,
                                              int64_t block_bytes = 0);
  // Gives a region's space back to the file system.
  absl::Status Discard(const Region& region);

  // Both return when all transfers have ended. Several threads may call them, for different blocks.
  // Errors name the rank, the file and the region.
  absl::Status Read(std::span<const Transfer> transfers) const;
  absl::Status Write(std::span<const Transfer> transfers) const;

 private:
  SwapFile(Io& io, std::shared_ptr<File> file, int job_rank, int64_t block_bytes, FailGroup fail);

  absl::Status FailGroupOnError(std::string_view task, const absl::Status& cause) const;
  absl::Status Verify(const Transfer& transfer) const;

  Io& io_;
  const std::shared_ptr<File> file_;
  const int job_rank_;
  const int64_t block_bytes_;
  const FailGroup fail_;
  int64_t used_ = 0;
  int64_t reserved_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_TIERS_SWAP_FILE_H_
