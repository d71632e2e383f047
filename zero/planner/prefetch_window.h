#ifndef SHARDLINE_ZERO_PLANNER_PREFETCH_WINDOW_H_
#define SHARDLINE_ZERO_PLANNER_PREFETCH_WINDOW_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace shardline {

// Walks along an order of units, with a window on the unit that is in use and on those that are
// gathered ahead of it. What enters the window depends on the position alone, so ranks that walk
// one order launch the same gathers, whichever units they use.
class PrefetchWindow {
 public:
  // The window reaches `ahead` units past the position. Those that are `free` do not count, unless
  // `ahead` is 0. `free` has an entry for every unit. It starts empty, before the first position.
  PrefetchWindow(std::vector<int> order, int64_t ahead, std::vector<bool> free);

  // Takes in what it has room for, and returns the units that were not in it.
  std::vector<int> Fill();
  // Moves to the next position, which must exist. Fill must follow.
  void Advance();

  // How many positions it has reached, and how many it has yet to.
  size_t reached() const { return reached_; }
  size_t remaining() const { return order_.size() - reached_; }
  // How often it must advance to reach `unit`, if that is still to come.
  std::optional<size_t> StepsTo(int unit) const;
  bool Contains(int unit) const { return uses_[unit] > 0; }

 private:
  std::vector<int> order_;
  int64_t ahead_;
  std::vector<bool> free_;
  std::vector<int> uses_;  // Within the window.
  size_t reached_ = 0;
  size_t end_ = 0;
  int64_t counted_ = 0;  // Past the position.
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNER_PREFETCH_WINDOW_H_
