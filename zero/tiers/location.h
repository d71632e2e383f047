#ifndef SHARDLINE_ZERO_TIERS_LOCATION_H_
#define SHARDLINE_ZERO_TIERS_LOCATION_H_

#include <cstdint>

#include "zero/layout/options.pb.h"
#include "zero/tiers/swap_file.h"

namespace shardline {

// Where a range of bytes rests. Owns nothing. On disk it must be whole blocks of its region.
struct Location {
  Tier tier = Tier::DEVICE;
  int64_t bytes = 0;
  char* data = nullptr;  // Unless it is on disk.
  SwapFile::Region* region = nullptr;
  int64_t begin = 0;  // In the region.

  explicit operator bool() const { return data != nullptr || region != nullptr; }

  // The `size` bytes from `offset` on. The range is not checked.
  Location Slice(int64_t offset, int64_t size) const {
    return {tier, size, data == nullptr ? nullptr : data + offset, region, begin + offset};
  }
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_TIERS_LOCATION_H_
