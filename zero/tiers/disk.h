#ifndef SHARDLINE_ZERO_TIERS_DISK_H_
#define SHARDLINE_ZERO_TIERS_DISK_H_

#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "comm/collective/group.h"
#include "zero/tiers/swap_file.h"

namespace shardline {

// One of a rank's swap files. The other ranks cannot go on without it, so each failure is theirs
// too. The methods are SwapFile's.
class Disk {
 public:
  Disk(std::unique_ptr<SwapFile> file, FailGroup fail)
      : file_(std::move(file)), fail_(std::move(fail)) {}

  absl::StatusOr<std::unique_ptr<SwapFile::Region>> Add(std::string label, int64_t bytes) {
    auto region = file_->Add(std::move(label), bytes);
    FailGroupOnError(region.status()).IgnoreError();
    return region;
  }

  absl::Status Discard(const SwapFile::Region& region) {
    return FailGroupOnError(file_->Discard(region));
  }

  absl::Status Read(std::span<const SwapFile::Transfer> transfers) const {
    return FailGroupOnError(file_->Read(transfers));
  }
  absl::Status Write(std::span<const SwapFile::Transfer> transfers) const {
    return FailGroupOnError(file_->Write(transfers));
  }

 private:
  absl::Status FailGroupOnError(absl::Status status) const {
    if (!status.ok()) fail_(status);
    return status;
  }

  const std::unique_ptr<SwapFile> file_;
  const FailGroup fail_;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_TIERS_DISK_H_
