#include "zero/planner/prefetch_window.h"

#include <algorithm>
#include <utility>

namespace shardline {

PrefetchWindow::PrefetchWindow(const Layout& layout)
    : layout_(layout),
      free_(layout.size()),
      positions_(layout.size()),
      uses_in_window_(layout.size()) {}

void PrefetchWindow::SetOrder(std::vector<ParamId> order, int64_t capacity, ParamSet free) {
  capacity_ = capacity;
  free_ = std::move(free);
  order_ = std::move(order);
  begin_ = end_ = 0;
  most_uses_.reset();
  for (std::vector<size_t>& positions : positions_.all()) positions.clear();
  for (size_t i = 0; i < order_.size(); ++i) positions_[order_[i]].push_back(i);
}

std::vector<ParamId> PrefetchWindow::Use(ParamId id) {
  const std::vector<size_t>& positions = positions_[id];
  if (positions.empty()) return {};
  const auto next = std::ranges::lower_bound(positions, begin_);
  const size_t position = next == positions.end() ? positions.front() : *next;
  const size_t expected = begin_ % order_.size();
  if (position != expected && (position < begin_ || position > end_)) {
    most_uses_ = 0;
  } else if (most_uses_.has_value()) {
    const size_t skipped = position - expected;
    most_uses_ = std::max(*most_uses_ + 1, skipped) - skipped;
  }
  return MoveTo(position + 1);
}

std::vector<ParamId> PrefetchWindow::Rewind() {
  std::vector<ParamId> dropped = MoveTo(end_);
  begin_ = end_ = 0;
  most_uses_.reset();
  return dropped;
}

std::vector<ParamId> PrefetchWindow::MoveTo(size_t position) {
  const bool inside = position > begin_ && position <= end_;
  std::vector<ParamId> dropped;
  for (size_t i = begin_; i < (inside ? position : end_); ++i) {
    if (--uses_in_window_[order_[i]] > 0) continue;
    elements_ -= Size(order_[i]);
    dropped.push_back(order_[i]);
  }
  begin_ = position;
  if (!inside) end_ = position;
  return dropped;
}

std::optional<ParamId> PrefetchWindow::Next() const {
  if (end_ == order_.size()) return std::nullopt;
  if (most_uses_.has_value() && end_ - begin_ >= *most_uses_) return std::nullopt;
  const ParamId id = order_[end_];
  if (!Contains(id) && Size(id) > capacity_ - elements_) return std::nullopt;
  return id;
}

void PrefetchWindow::Extend() {
  const ParamId id = order_[end_++];
  if (uses_in_window_[id]++ == 0) elements_ += Size(id);
}

}  // namespace shardline
