#ifndef SHARDLINE_ZERO_TIERS_SWAP_FILE_H_
#define SHARDLINE_ZERO_TIERS_SWAP_FILE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/file.h"
#include "aio/io.h"
#include "aio/operation.h"
#include "core/device/buffer.h"

namespace shardline {

// A nameless file of checksummed regions. It goes when the process does, however that ends.
// Regions start at a page, and so should memory, for the disk to reach it directly.
class SwapFile {
 public:
  // One array's place in the file. It reads as zeros until it is written.
  struct Region {
    std::string label;  // As in "the first moments of 'fc.weight'".
    int64_t offset = 0;
    int64_t bytes = 0;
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
  static absl::StatusOr<std::unique_ptr<SwapFile>> Create(Io& io, const std::string& directory,
                                                          int rank, int64_t block_bytes);

  // Takes disk space now, for regions of `bytes` in all. Each takes whole pages.
  absl::Status Reserve(int64_t bytes);
  // Takes reserved space, or reserves more. Neither is thread-safe.
  absl::StatusOr<std::unique_ptr<Region>> Add(std::string label, int64_t bytes);
  // Gives a region's space back to the file system.
  absl::Status Discard(const Region& region);

  // Both return when all transfers have ended. Several threads may call them, for different blocks.
  // Errors name the rank, the file and the region.
  absl::Status Read(std::span<const Transfer> transfers) const;
  absl::Status Write(std::span<const Transfer> transfers) const;

 private:
  SwapFile(Io& io, std::shared_ptr<File> file, int rank, int64_t block_bytes);

  absl::Status Verify(const Transfer& transfer) const;

  Io& io_;
  const std::shared_ptr<File> file_;
  const int rank_;
  const int64_t block_bytes_;
  int64_t used_ = 0;
  int64_t reserved_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_TIERS_SWAP_FILE_H_
