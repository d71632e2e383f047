#include "zero/gradients/pacer.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "comm/collective/exchange.h"
#include "core/base/status_macros.h"

namespace shardline {

void Pacer::BeginPass() {
  current_.clear();
  repeating_ = true;
}

// The answer is as many rounds as the neediest rank must run to have room, or as many as are
// complete on every rank if that is more. All ranks compute it from the same exchange.
absl::StatusOr<int64_t> Pacer::AfterGather(ParamId id, const std::string& name,
                                           absl::FunctionRef<RoundDemand()> demand) {
  const size_t index = current_.size();
  repeating_ = repeating_ && index < known_.size() && known_[index].id == id;
  if (repeating_) return current_.emplace_back(known_[index]).rounds;

  const RoundDemand own = demand();
  SHARDLINE_ASSIGN_OR_RETURN(
      const std::vector<RoundDemand> all,
      Exchange<RoundDemand>(control_, absl::StrCat("the backward pass at '", name, "'"),
                            {&own, 1}));
  current_.push_back({id, std::max(std::ranges::max(all, {}, &RoundDemand::needed).needed,
                                   std::ranges::min(all, {}, &RoundDemand::ready).ready)});
  return current_.back().rounds;
}

void Pacer::Reset() {
  known_.clear();
  current_.clear();
}

}  // namespace shardline
