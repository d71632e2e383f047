#include <cstddef>
#include <set>
#include <utility>
#include <vector>

#include "core/base/test_setups.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

TEST(Pairwise, AnyTwoValuesMeetInFewCombinations) {
  const std::vector<size_t> sizes = {3, 4, 3, 1, 2};
  const std::vector<Combination> all = EveryCombination(sizes);
  EXPECT_EQ(std::set(all.begin(), all.end()).size(), 72);
  const std::vector<Combination> chosen = Pairwise(all);
  EXPECT_LE(chosen.size(), 16);
  for (size_t a = 0; a < sizes.size(); ++a) {
    for (size_t b = 0; b < a; ++b) {
      std::set<std::pair<size_t, size_t>> met;
      for (const Combination& values : chosen) met.emplace(values[a], values[b]);
      EXPECT_EQ(met.size(), sizes[a] * sizes[b]) << a << " and " << b;
    }
  }
}

}  // namespace
}  // namespace shardline
