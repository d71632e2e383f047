#ifndef SHARDLINE_ZERO_LAYOUT_SIZES_H_
#define SHARDLINE_ZERO_LAYOUT_SIZES_H_

#include <algorithm>
#include <bit>
#include <cstdint>

#include "aio/operation.h"
#include "core/base/math.h"
#include "core/kernels/dtype.h"
#include "core/kernels/jobs.h"
#include "zero/layout/layout.h"

namespace shardline {

// The bytes of one fp32 element.
inline constexpr int64_t kFloatBytes = SizeOf(DType::kFloat32);

// The sizes of the buffers that trade memory for speed. They are the same on all ranks.
struct Sizes {
  // How many there are of each buffer.
  static constexpr int kBuckets = 2;  // One is packed while the other travels.
  // Room for an unfinished round of each of the three dtypes, and for one more out of order.
  static constexpr int kPoolBuckets = 4;
  static constexpr int kGradientChunks = 2;  // One is summed into while the other leaves.
  static constexpr int kMoverChunks = 3;
  static constexpr int kUpdateChunks = 4;  // Being read, updated and written, and one waiting.

  // On the host, a unit's weights up to this size travel in one array. Copying them twice takes
  // less time than a round trip for each.
  static constexpr int64_t kLargestPacked = kMiB / 4;

  // The staging buffer for those weights.
  static int64_t PackedBytes(const Layout& layout, bool on_host) {
    if (!on_host || layout.alone() || !layout.gathers()) return 0;
    int64_t most = 0;
    for (const Unit& unit : layout.units()) {
      int64_t bytes = 0;
      for (const ParamId id : unit.params) {
        if (layout.WholeBytes(id) <= kLargestPacked) bytes += layout.WholeBytes(id);
      }
      if (unit.params.size() > 1) most = std::max(most, bytes);
    }
    return most;
  }

  // The staging buffer in symmetric memory, for any unit but the root.
  static int64_t SymmetricBytes(const EngineOptions& options, const Layout& layout) {
    int64_t most = 0;
    for (const Unit& unit : layout.units()) most = std::max(most, unit.root ? 0 : unit.bytes);
    return options.symmetric_memory() ? most : 0;
  }

  // The numbers that each rank sends along with its part of a step's gradient norm.
  static constexpr int kReportWords = 9;

  // So that a chunk has room for a block's worth of elements of all five arrays of an update.
  static constexpr int64_t kChunkBlocks = 16;
  static constexpr int64_t kLargestBlockBytes = 16 * kPageBytes;

  int64_t max_width = 0;    // Of the first domain's widest round, in elements.
  int64_t prefetch = 0;     // As in Placement.
  int64_t chunk_bytes = 0;  // A power of two. State moves between tiers in pieces of this size.

  // What one checksum covers. Rounds and chunks are cut between such blocks.
  int64_t block_bytes() const {
    const auto row = static_cast<int64_t>(std::bit_floor<uint64_t>(max_width * sizeof(float)));
    return std::clamp(std::min(row, chunk_bytes / kChunkBlocks), kPageBytes, kLargestBlockBytes);
  }

  // The same for an array of `dtype`. Coded blocks and pages end together only this often.
  static constexpr int64_t kCodedBlockElements = 65536;
  int64_t block_bytes(DType dtype) const {
    return IsCoded(dtype) ? BytesOf(dtype, kCodedBlockElements) : block_bytes();
  }

  // How many elements of a round of `width` each rank of a shard group sums. At stage 0 they share
  // its one row.
  static int64_t Share(const Domain& domain, int64_t width) {
    return RoundUp(CeilDiv(width * domain.owners, domain.ranks), kBlockElements);
  }

  // The width of the domain's widest round, and of the widest of all.
  int64_t width(const Domain& domain) const { return max_width * domain.widening; }
  int64_t width(const Layout& layout) const {
    return width(*std::ranges::max_element(layout.domains(), {}, &Domain::widening));
  }

  // Enough for the domain's widest round in fp32. No domain needs more than the first.
  int64_t bucket_bytes(const Domain& domain) const {
    return Share(domain, width(domain)) * domain.ranks * kFloatBytes;
  }
  int64_t bucket_bytes(const Layout& layout) const {
    return bucket_bytes(layout.domains().front());
  }

  // What receives a bucket on the copying path. With quantised gradients a host's ranks may
  // exchange fp32 rows that are each rounded up to a block.
  int64_t received_bytes(const EngineOptions& options, const Domain& domain) const {
    const int64_t blocks = options.quantized_gradients() ? domain.ranks : 0;
    return bucket_bytes(domain) + blocks * BlockBytes(DType::kFloat32);
  }

  // Enough for one row of a bucket in fp32, with a share for each replica. 0 without replicas.
  int64_t replica_row_bytes(const Layout& layout) const {
    int64_t most = 0;
    for (const Domain& domain : layout.domains()) {
      if (domain.replicas == 1) continue;
      most = std::max(most, RoundUp(width(domain), kBlockElements * domain.replicas));
    }
    return most * kFloatBytes;
  }
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_LAYOUT_SIZES_H_
