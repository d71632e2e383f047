#include "comm/start/launcher.h"

#include <cstdlib>
#include <map>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardline {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

// NOLINTBEGIN(concurrency-mt-unsafe)
std::string Found(const std::string& variables) {
  const std::map<std::string, std::string> values =
      absl::StrSplit(variables, absl::ByAnyChar(" ="), absl::SkipEmpty());
  for (const auto& [name, value] : values) setenv(name.c_str(), value.c_str(), 1);
  const absl::StatusOr<Launch> launch = FindLaunch();
  for (const auto& [name, value] : values) unsetenv(name.c_str());
  if (!launch.ok()) return std::string(launch.status().message());
  return absl::StrCat(launch->rank, "/", launch->size, " local ", launch->local_rank.value_or(0),
                      launch->one_host ? " one " : " many ", launch->name);
}
// NOLINTEND(concurrency-mt-unsafe)

constexpr const char* kStep =
    " SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=2 SLURM_JOB_ID=7 "
    "SLURM_STEP_ID=0";

TEST(LauncherTest, KnowsEachLauncher) {
  EXPECT_EQ(Found(""), "0/1 local 0 one ");
  EXPECT_EQ(Found(kStep), "3/4 local 1 many 7 0");
  EXPECT_EQ(Found(absl::StrCat("PMI_RANK=3 PMI_SIZE=4", kStep)), "3/4 local 1 many 7 0");
  EXPECT_EQ(Found(absl::StrCat("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_PORT=9 "
                               "TORCHELASTIC_RESTART_COUNT=5",
                               kStep)),
            "1/2 local 1 one 9 5");
  EXPECT_EQ(Found("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 "
                  "PMIX_NAMESPACE=x"),
            "1/2 local 0 many x");
  EXPECT_THAT(Found("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"),
              StartsWith("1/2 local 1 one pid "));
}

TEST(LauncherTest, ABatchScriptIsALoneRank) {
  EXPECT_EQ(Found("SLURM_PROCID=0 SLURM_NTASKS=4"), "0/1 local 0 one ");
}

TEST(LauncherTest, TakesSlurmIdsBeyondAnInt) {
  EXPECT_EQ(Found("SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=4000000000 SLURM_STEP_ID=0"),
            "1/2 local 0 many 4000000000 0");
}

TEST(LauncherTest, IgnoresTheRankOfAnOnlyTask) {
  EXPECT_EQ(Found("PMI_RANK=3 PMI_SIZE=1"), "0/1 local 0 one ");
}

TEST(LauncherTest, NamesTheVariableThatIsWrong) {
  EXPECT_THAT(Found("WORLD_SIZE=2"), HasSubstr("2 tasks, but RANK is not set"));
  EXPECT_THAT(Found("WORLD_SIZE=two RANK=0"), HasSubstr("WORLD_SIZE must be an integer"));
  EXPECT_THAT(Found("WORLD_SIZE=2 RANK=2"), HasSubstr("RANK is 2, but WORLD_SIZE is 2"));
  EXPECT_THAT(Found("PMIX_RANK=1"), HasSubstr("PMIX_RANK is 1, but no variable gives"));
  EXPECT_THAT(Found("RANK=0"), HasSubstr("RANK is 0, but no variable gives"));
}

}  // namespace
}  // namespace shardline
