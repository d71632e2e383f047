#include "zero/memory/arena.h"

#include <algorithm>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace shardline {
namespace {

TEST(Arena, TakesTheFirstGapThatFits) {
  std::mt19937 random(1);
  std::string cells(50, '.');
  Arena arena(std::ssize(cells));
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (int turn = 0; turn < 5000; ++turn) {
    if (random() % 2 == 0 && !taken.empty()) {
      std::swap(taken[random() % taken.size()], taken.back());
      const auto [offset, bytes] = taken.back();
      taken.pop_back();
      arena.Return(offset, bytes);
      std::fill_n(cells.begin() + offset, bytes, '.');
      continue;
    }
    const auto bytes = static_cast<int64_t>(1 + random() % 20);
    const int64_t offset = arena.Take(bytes).value_or(-1);
    ASSERT_EQ(offset, static_cast<int64_t>(cells.find(std::string(bytes, '.'))));
    if (offset < 0) continue;
    taken.emplace_back(offset, bytes);
    std::fill_n(cells.begin() + offset, bytes, '#');
  }
}

TEST(Arena, LeavesTheStartFreeWhenAsked) {
  Arena arena(100);
  EXPECT_EQ(arena.Take(10, 80), 80);
  EXPECT_EQ(arena.Take(11, 80), std::nullopt);
  EXPECT_EQ(arena.Take(80), 0);
  EXPECT_EQ(arena.Take(10), 90);
}

}  // namespace
}  // namespace shardline
