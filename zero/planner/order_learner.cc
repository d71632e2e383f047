#include "zero/planner/order_learner.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "comm/collective/exchange.h"
#include "core/base/status_macros.h"

namespace shardline {

OrderLearner::OrderLearner(const Layout& layout, int64_t pool_bytes)
    : layout_(layout), pool_bytes_(pool_bytes), progress_(layout.size()) {
  for (const ParamId id : std::views::reverse(layout.ids())) {
    if (layout[id].trainable) order_.push_back(id);
  }
}

void OrderLearner::EndBackward() {
  // A gradient that comes twice waits for its second part, while such take up half of the pool at
  // most. A full pool would send every round before its gradients have come.
  ParamSet seen(layout_.size());
  int64_t room = pool_bytes_ / 2;
  for (size_t i = 0; i < arrivals_.size(); ++i) {
    if (seen.Has(arrivals_[i])) {
      if (layout_.WholeBytes(arrivals_[i]) > room) continue;
      room -= layout_.WholeBytes(arrivals_[i]);
    }
    seen.Add(arrivals_[i]);
    progress_[arrivals_[i]] = static_cast<float>(i + 1) / static_cast<float>(arrivals_.size());
  }
  arrivals_.clear();
}

absl::StatusOr<bool> OrderLearner::Revise(Channel& control, bool mispredicted) {
  if (std::exchange(revised_, true) && !mispredicted) return false;
  SHARDLINE_ASSIGN_OR_RETURN(const std::vector<float> all,
                             Exchange<float>(control, "the order of gradients", progress_.all()));
  // A round can go only when the last rank has its gradients.
  PerParam<float> latest(layout_.size());
  for (size_t i = 0; i < all.size(); ++i) {
    float& value = latest.all()[i % layout_.size()];
    value = std::max(value, all[i]);
  }
  // A parameter that has been idle so far stays behind its neighbour. If it were left out, its
  // first gradient would wait for the end of the pass, however large.
  std::vector<ParamId> order;
  float neighbour = 0;
  for (const ParamId id : std::views::reverse(layout_.ids())) {
    if (latest[id] == 0 && !layout_[id].trainable) continue;
    if (latest[id] == 0) latest[id] = neighbour;
    neighbour = latest[id];
    order.push_back(id);
  }
  std::ranges::stable_sort(order, {}, [&](ParamId id) { return latest[id]; });
  order_ = std::move(order);
  return true;
}

}  // namespace shardline
