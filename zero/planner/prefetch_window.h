#ifndef SHARDLINE_ZERO_PLANNER_PREFETCH_WINDOW_H_
#define SHARDLINE_ZERO_PLANNER_PREFETCH_WINDOW_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "zero/layout/layout.h"
#include "zero/layout/param_id.h"

namespace shardline {

// Tracks the place in an expected order of uses, and the stretch just ahead of it whose weights
// are worth having gathered. Real uses may leave the order at any point.
//
// A use that lies before the window, or further than just past it, has left the order. After such
// a use, the window starts empty and grows by one use for each that follows the order. So a run of
// reads in another order, such as an export, gathers each weight about once.
class PrefetchWindow {
 public:
  explicit PrefetchWindow(const Layout& layout);

  // The window must be empty. The weights in it, but for `free` ones, will never add up to more
  // than `capacity` elements. If that is negative it stays empty.
  void SetOrder(std::vector<ParamId> order, int64_t capacity, ParamSet free);

  // Moves past the next expected use of `id`, or its first if none is left. Returns the weights
  // that have left the window.
  std::vector<ParamId> Use(ParamId id);
  // Empties the window and goes back to the start. Returns the weights that were in it.
  std::vector<ParamId> Rewind();

  // The weight that Extend would take in, if it fits.
  std::optional<ParamId> Next() const;
  // Takes that weight in. Next must have returned one.
  void Extend();

  // Whether a use of the weight lies in the window.
  bool Contains(ParamId id) const { return uses_in_window_[id] > 0; }

 private:
  std::vector<ParamId> MoveTo(size_t position);
  int64_t Size(ParamId id) const { return free_.Has(id) ? 0 : layout_[id].numel; }

  const Layout& layout_;
  int64_t capacity_ = 0;
  ParamSet free_;
  std::vector<ParamId> order_;
  PerParam<std::vector<size_t>> positions_;
  size_t begin_ = 0;
  size_t end_ = 0;
  // The most uses that the window may have. There is no limit while the order has been followed.
  std::optional<size_t> most_uses_;
  PerParam<int> uses_in_window_;
  int64_t elements_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PLANNER_PREFETCH_WINDOW_H_
