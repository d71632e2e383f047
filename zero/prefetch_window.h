#ifndef SHARDLINE_ZERO_PREFETCH_WINDOW_H_
#define SHARDLINE_ZERO_PREFETCH_WINDOW_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "zero/layout.h"
#include "zero/param_id.h"

namespace shardline {

// Tracks the place in an expected order of uses, and the stretch just ahead of it whose weights
// are worth having gathered. Real uses may leave the order at any point.
class PrefetchWindow {
 public:
  // The weights in the window never add up to more than `capacity` elements.
  PrefetchWindow(const Layout& layout, int64_t capacity);

  // The window must be empty.
  void Follow(std::vector<ParamId> order);

  // Moves past the next expected use of `id`, or its first if none is left. Returns the weights
  // that have left the window.
  std::vector<ParamId> Use(ParamId id);
  // Empties the window and goes back to the start. Returns the weights that were in it.
  std::vector<ParamId> Rewind();

  // The weight that Extend would take in, if it fits.
  std::optional<ParamId> Next() const;
  void Extend();

  bool Wants(ParamId id) const { return uses_in_window_[id] > 0; }

 private:
  std::vector<ParamId> MoveTo(size_t position);

  const Layout& layout_;
  const int64_t capacity_;
  std::vector<ParamId> order_;
  PerParam<std::vector<size_t>> positions_;
  size_t begin_ = 0;
  size_t end_ = 0;
  PerParam<int> uses_in_window_;
  int64_t elements_ = 0;
};

}  // namespace shardline

#endif  // SHARDLINE_ZERO_PREFETCH_WINDOW_H_
