#ifndef SHARDLINE_ZERO_CHECKPOINT_MIRRORS_H_
#define SHARDLINE_ZERO_CHECKPOINT_MIRRORS_H_

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "comm/health/lockstep.h"
#include "core/device/buffer.h"

namespace shardline {

// Gives each rank's file a second copy on another host. The hosts form a ring in the order of their
// first ranks, and the ranks of one deal their files out to those of the next. One host has none.
class Mirrors {
 public:
  // Memory for `bytes` of the file of rank `of`, from `offset` on.
  using Window = absl::FunctionRef<Buffer(int of, int64_t offset, int64_t bytes)>;
  // Fills a window of this rank's own file before it is sent, or stores one that has come.
  using Move = absl::FunctionRef<absl::Status(int of, int64_t offset, const Buffer& window)>;

  // Collective. `host` is any number that the ranks of one have in common. `bytes` is the size of
  // this rank's file, and `room` the most that its windows may take together.
  static absl::StatusOr<Mirrors> Plan(int64_t host, int64_t bytes, int64_t room, Lockstep& ranks);

  // The ranks whose files this one gets.
  const std::vector<int>& sources() const { return sources_; }
  int64_t bytes(int rank) const { return bytes_[rank]; }
  // The longest window.
  int64_t window_bytes() const { return window_bytes_; }

  // Collective, and gives all ranks the same result.
  absl::Status Copy(Window window, Move move, Lockstep& ranks) const;

 private:
  static constexpr int kNone = -1;

  int mirror_ = kNone;
  std::vector<int> sources_;
  std::vector<int64_t> bytes_;
  int64_t window_bytes_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_CHECKPOINT_MIRRORS_H_
