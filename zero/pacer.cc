#include "zero/pacer.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "comm/exchange.h"
#include "core/status_macros.h"

namespace shardline {

void Pacer::BeginPass() {
  current_.clear();
  repeating_ = true;
}

absl::StatusOr<int64_t> Pacer::AfterGather(ParamId id, const std::string& name,
                                           absl::FunctionRef<Wish()> wish) {
  const size_t index = current_.size();
  repeating_ = repeating_ && index < known_.size() && known_[index].id == id;
  if (repeating_) return current_.emplace_back(known_[index]).rounds;

  const Wish own = wish();
  SHARDLINE_ASSIGN_OR_RETURN(
      const std::vector<Wish> all,
      Exchange<Wish>(control_, absl::StrCat("the backward pass at '", name, "'"), {&own, 1}));
  current_.push_back({id, std::max(std::ranges::max(all, {}, &Wish::needed).needed,
                                   std::ranges::min(all, {}, &Wish::ready).ready)});
  return current_.back().rounds;
}

void Pacer::Forget() {
  known_.clear();
  current_.clear();
}

}  // namespace shardline
