#include "core/base/numa.h"

#include <sched.h>

#include <filesystem>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace shardline {
namespace {

TEST(Numa, ANodeOffersOnlyProcessorsThatTheThreadMayUse) {
  const std::filesystem::path root = testing::TempDir();
  const int own = sched_getcpu();
  for (const int cpu : {own, CPU_SETSIZE - 1}) {
    create_directories(root / "sys/devices/system/node/node3" / ("cpu" + std::to_string(cpu)));
  }
  EXPECT_EQ(UsableCpusOfNode(3, root), std::vector{own});
  EXPECT_EQ(UsableCpusOfNode(2, root), std::vector<int>());
}

}  // namespace
}  // namespace shardline
