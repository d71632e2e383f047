#ifndef SHARDLINE_ZERO_TIERS_TIERS_H_
#define SHARDLINE_ZERO_TIERS_TIERS_H_

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "aio/io.h"
#include "comm/collective/group.h"
#include "core/device/device.h"
#include "zero/layout/layout.h"
#include "zero/layout/options.pb.h"
#include "zero/layout/sizes.h"
#include "zero/memory/ledger.h"
#include "zero/tiers/host_place.h"
#include "zero/tiers/mover.h"
#include "zero/tiers/swap_file.h"

namespace shardline {

// What offload runs on, besides the engine's device. What is null and needed gets its defaults.
struct OffloadResources {
  std::unique_ptr<Device> host;  // A CPU device, unless the engine's own is one.
  std::unique_ptr<Io> io;
  std::filesystem::path root = "/";  // Under which sysfs describes the NUMA nodes.
};

// The ways to the tiers outside the device: one for the weights, one for gradients and optimizer
// state, and one for activations.
class Tiers {
 public:
  struct TierPath {
    std::unique_ptr<SwapFile> disk;  // Null unless the tier is the disk.
    std::unique_ptr<Mover> mover;
    std::vector<Buffer> registered;
  };

  Tiers(Device& device, Ledger& ledger, const Sizes& sizes, OffloadResources resources);

  // Collective. Creates the swap files, with all the space that training will need.
  absl::Status Open(const EngineOptions& options, const Layout& layout, Group& group);
  // Waits for the movers' I/O.
  void Synchronize();
  // Frees what `state` and `activations` have.
  void CloseState();

  TierPath& weights() { return weights_; }
  TierPath& state() { return state_; }
  TierPath& activations() { return activations_; }
  // Only an engine that offloads has it.
  Device& host() { return device_.is_host() ? device_ : *resources_.host; }
  // A stream of that, whose thread is in the same place as the kernels' threads.
  absl::StatusOr<std::unique_ptr<Stream>> CreateHostStream();
  // Zeros in that place too. They are not pinned.
  absl::StatusOr<Buffer> AllocateOnHost(int64_t bytes, std::string_view purpose) const;

  // Pinned, and aligned for the disk. They stay as long as `path`.
  absl::StatusOr<std::vector<Buffer>> AllocateChunks(TierPath& path, int count);

  // What the I/O has had to fall back on, once.
  std::vector<std::string> TakeNotices();

 private:
  absl::Status OpenDisk(TierPath& path, const std::string& directory, int64_t bytes,
                        const Group& group);

  Device& device_;
  Ledger& ledger_;
  const Sizes& sizes_;
  OffloadResources resources_;
  HostPlace place_;
  TierPath weights_;
  TierPath state_;
  TierPath activations_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_TIERS_TIERS_H_
