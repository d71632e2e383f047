#include "zero/planner/prefetch_window.h"

#include <utility>

namespace shardline {

PrefetchWindow::PrefetchWindow(std::vector<int> order, int64_t ahead, std::vector<bool> free)
    : order_(std::move(order)), ahead_(ahead), free_(std::move(free)), uses_(free_.size()) {}

std::vector<int> PrefetchWindow::Fill() {
  std::vector<int> entered;
  for (; end_ < order_.size(); ++end_) {
    const int unit = order_[end_];
    if (end_ >= reached_) {
      if (ahead_ == 0 || (!free_[unit] && counted_ == ahead_)) break;
      counted_ += free_[unit] ? 0 : 1;
    }
    if (uses_[unit]++ == 0) entered.push_back(unit);
  }
  return entered;
}

void PrefetchWindow::Advance() {
  if (reached_ > 0) --uses_[order_[reached_ - 1]];
  if (reached_ < end_ && !free_[order_[reached_]]) --counted_;
  ++reached_;
}

std::optional<size_t> PrefetchWindow::StepsTo(int unit) const {
  for (size_t i = reached_; i < order_.size(); ++i) {
    if (order_[i] == unit) return i + 1 - reached_;
  }
  return std::nullopt;
}

}  // namespace shardline
