#ifndef SHARDLINE_CORE_BASE_TEST_SETUPS_H_
#define SHARDLINE_CORE_BASE_TEST_SETUPS_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

namespace shardline {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

// For each axis, the position of one of its values.
using Combination = std::vector<size_t>;

inline std::vector<Combination> EveryCombination(const std::vector<size_t>& sizes) {
  std::vector<Combination> all = {{}};
  for (const size_t size : sizes) {
    for (const Combination& start : std::exchange(all, {})) {
      for (size_t value = 0; value < size; ++value) all.emplace_back(start).push_back(value);
    }
  }
  return all;
}

// A few of `all`, in which any two values still meet. Each is the one that adds the most pairs.
inline std::vector<Combination> Pairwise(const std::vector<Combination>& all) {
  using Pair = std::array<size_t, 4>;
  std::set<Pair> met;
  const auto unmet = [&](const Combination& values) {
    std::vector<Pair> pairs;
    for (size_t a = 0; a < values.size(); ++a) {
      for (size_t b = 0; b <= a; ++b) {
        if (const Pair pair = {a, values[a], b, values[b]}; !met.contains(pair)) {
          pairs.push_back(pair);
        }
      }
    }
    return pairs;
  };
  std::vector<Combination> chosen;
  while (true) {
    // Among equals it takes the last, because axes end with their most demanding values.
    const Combination& best = *std::max_element(
        all.rbegin(), all.rend(),
        [&](const auto& a, const auto& b) { return unmet(a).size() < unmet(b).size(); });
    const std::vector<Pair> pairs = unmet(best);
    if (pairs.empty()) return chosen;
    met.insert(pairs.begin(), pairs.end());
    chosen.push_back(best);
  }
}

// A test's set-ups: every combination of the axes' values, or under a sanitizer, which makes each
// several times as slow, a pairwise choice of them.
template <typename... Value>
std::vector<std::tuple<Value...>> Setups(const std::vector<Value>&... axes) {
  const std::vector<Combination> all = EveryCombination({axes.size()...});
  std::vector<std::tuple<Value...>> setups;
  for (const Combination& values : kSanitized ? Pairwise(all) : all) {
    auto position = values.begin();
    setups.push_back(std::tuple<Value...>{axes[*position++]...});  // Braces go from left to right.
  }
  return setups;
}

}  // namespace shardline

#endif  // SHARDLINE_CORE_BASE_TEST_SETUPS_H_
