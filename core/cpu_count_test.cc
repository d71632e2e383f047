#include "core/cpu_count.h"

#include <fstream>
#include <map>
#include <string>

#include "gtest/gtest.h"

namespace shardline {
namespace {

int CpusWith(const std::string& name, const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = std::filesystem::path(testing::TempDir()) / name;
  for (const auto& [path, text] : files) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }
  return UsableCpus(root);
}

TEST(UsableCpus, IsCappedByTheQuotaOfAnyAncestor) {
  const int affinity = CpusWith("none", {});
  if (affinity < 2) GTEST_SKIP() << "a quota shows only with two processors or more";
  EXPECT_EQ(CpusWith("unlimited", {{"proc/self/cgroup", "0::/a\n"},
                                   {"sys/fs/cgroup/a/cpu.max", "max 100000\n"}}),
            affinity);
  EXPECT_EQ(CpusWith("two", {{"proc/self/cgroup", "0::/a/b\n"},
                             {"sys/fs/cgroup/a/cpu.max", "50000 100000\n"},
                             {"sys/fs/cgroup/a/b/cpu.max", "max 100000\n"}}),
            1);
  EXPECT_EQ(CpusWith("one", {{"proc/self/cgroup", "3:memory:/\n2:cpu,cpuacct:/outside\n"},
                             {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n"},
                             {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"}}),
            1);
}

}  // namespace
}  // namespace shardline
