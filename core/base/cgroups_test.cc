#include <fstream>
#include <map>
#include <string>

#include "core/base/cpu_count.h"
#include "core/base/usable_memory.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using Files = std::map<std::string, std::string>;

std::filesystem::path RootWith(const std::string& name, const Files& files) {
  std::filesystem::path root = std::filesystem::path(testing::TempDir()) / name;
  for (const auto& [path, text] : files) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }
  return root;
}

int CpusWith(const std::string& name, const Files& files) {
  return UsableCpus(RootWith(name, files));
}

TEST(UsableMemory, IsCappedByTheLimitOfAnyAncestor) {
  EXPECT_EQ(UsableMemory(RootWith("free", {{"proc/self/cgroup", "0::/a\n"},
                                           {"sys/fs/cgroup/a/memory.max", "max\n"}})),
            UsableMemory(RootWith("none", {})));
  EXPECT_EQ(UsableMemory(RootWith("new", {{"proc/self/cgroup", "0::/a/b\n"},
                                          {"sys/fs/cgroup/a/memory.max", "4096\n"},
                                          {"sys/fs/cgroup/a/b/memory.max", "8192\n"}})),
            4096);
  EXPECT_EQ(UsableMemory(RootWith("old", {{"proc/self/cgroup", "3:memory:/\n"},
                                          {"sys/fs/cgroup/memory/memory.limit_in_bytes", "512"}})),
            512);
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
