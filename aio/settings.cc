#include "aio/settings.h"

#include <cmath>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "aio/operation.h"
#include "core/base/math.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

absl::StatusOr<int64_t> Choose(std::string_view name, int64_t given, int64_t usual, int64_t most) {
  if (given >= 0 && given <= most) return given == 0 ? usual : given;
  return absl::InvalidArgumentError(absl::StrCat(name, " must be 1 to ", most, ", not ", given));
}

}  // namespace

absl::StatusOr<IoSettings> IoSettings::From(const IoOptions& options) {
  SHARDLINE_ASSIGN_OR_RETURN(const int64_t block,
                             Choose("block_size", options.block_size(), kMiB, 1024 * kMiB));
  SHARDLINE_ASSIGN_OR_RETURN(const int64_t depth,
                             Choose("queue_depth", options.queue_depth(), 32, 4096));
  SHARDLINE_ASSIGN_OR_RETURN(const int64_t workers, Choose("intra_op_parallelism",
                                                           options.intra_op_parallelism(), 1, 256));
  if (!IoOptions::Backend_IsValid(options.backend())) {
    return absl::InvalidArgumentError(absl::StrCat("there is no backend ", options.backend()));
  }
  const double timeout = options.timeout_s();
  if (!std::isfinite(timeout) || timeout < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("timeout_s must be positive and finite, not ", timeout));
  }
  return IoSettings{.block_bytes = RoundUp(block, kPageBytes),
                    .depth = static_cast<int>(depth),
                    .single_submit = options.single_submit(),
                    .overlap = !options.has_overlap_events() || options.overlap_events(),
                    .workers = static_cast<int>(workers),
                    .backend = options.backend(),
                    .timeout = absl::Seconds(timeout == 0 ? 600 : timeout)};
}

}  // namespace shardline
