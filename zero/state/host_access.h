#ifndef SHARDLINE_ZERO_STATE_HOST_ACCESS_H_
#define SHARDLINE_ZERO_STATE_HOST_ACCESS_H_

#include <cstring>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "core/base/status_macros.h"
#include "core/device/buffer.h"
#include "zero/state/context.h"
#include "zero/tiers/location.h"
#include "zero/tiers/swap_file.h"

namespace shardline {

// A rank's shard of one array, and the swap file that it is in if it is on disk.
struct Shard {
  Location location;
  const SwapFile* disk = nullptr;
};

// Blocking copies between the host and shards in any tier, for any one thread. Nothing else may
// be changing a shard. Offsets are multiples of Sizes::block_bytes, and on disk a copy touches the
// host's memory up to a whole number of pages.
class HostAccess {
 public:
  // Its copies come after the work that the compute stream has now.
  static absl::StatusOr<HostAccess> Create(const Context& context) {
    HostAccess access(context.kernels);
    if (!context.device.is_host()) {
      SHARDLINE_ASSIGN_OR_RETURN(access.stream_, context.device.CreateStream());
      access.stream_->WaitFor(context.compute);
    }
    return access;
  }

  // Fills `to` from the shard, starting at byte `offset`.
  absl::Status Read(const Shard& shard, int64_t offset, const Buffer& to) {
    const Location from = shard.location.Slice(offset, to.size());
    if (from.tier != Tier::DISK) return Copy(from.tier, from.data, to.data(), to.size());
    const SwapFile::Transfer transfer = {from.region, from.begin, from.bytes, to};
    return shard.disk->Read({&transfer, 1});
  }

  // Stores `from` in the shard, starting at byte `offset`.
  absl::Status Write(const Shard& shard, int64_t offset, const Buffer& from) {
    const Location to = shard.location.Slice(offset, from.size());
    if (to.tier != Tier::DISK) return Copy(to.tier, from.data(), to.data, from.size());
    const SwapFile::Transfer transfer = {to.region, to.begin, to.bytes, from};
    return shard.disk->Write({&transfer, 1});
  }

  // Orders `stream` after the copies so far.
  void Join(Stream& stream) {
    if (stream_ != nullptr) stream.WaitFor(*stream_);
  }

 private:
  explicit HostAccess(Kernels& kernels) : kernels_(&kernels) {}

  absl::Status Copy(Tier tier, const char* from, char* to, int64_t bytes) {
    if (stream_ == nullptr || tier == Tier::HOST) {
      std::memcpy(to, from, bytes);
      return absl::OkStatus();
    }
    kernels_->Copy(*stream_, from, to, bytes);
    return stream_->Synchronize();
  }

  Kernels* kernels_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_STATE_HOST_ACCESS_H_
