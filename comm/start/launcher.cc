#include "comm/start/launcher.h"

#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

struct Names {
  const char* rank;
  const char* size;
  const char* local_rank;
  // It equals the size if there is one host. Slurm's counts the hosts instead.
  const char* local_size;
  std::array<const char*, 4> job;
};

// A launcher may run within one that comes after it.
constexpr auto kLaunchers = std::to_array<Names>({
    {"RANK",
     "WORLD_SIZE",
     "LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE"}},
    {"MV2_COMM_WORLD_RANK",
     "MV2_COMM_WORLD_SIZE",
     "MV2_COMM_WORLD_LOCAL_RANK",
     "MV2_COMM_WORLD_LOCAL_SIZE",
     {"MPIRUN_ID"}},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"PMI_JOBID"}},
    {"SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_LOCALID",
     "SLURM_STEP_NUM_NODES",
     {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
});
constexpr const Names& kHydra = kLaunchers[3];
constexpr const Names& kSlurm = kLaunchers[4];

std::string Text(const char* name) {
  const char* text = name == nullptr ? nullptr : std::getenv(name);  // NOLINT(concurrency-*)
  return text == nullptr ? "" : text;
}

absl::StatusOr<int> Number(const char* name, std::optional<int> otherwise = std::nullopt) {
  const std::string text = Text(name);
  if (text.empty() && otherwise.has_value()) return *otherwise;
  if (int number = 0; absl::SimpleAtoi(text, &number) && number >= 0) return number;
  return absl::InvalidArgumentError(absl::StrCat(name, " must be a number, not '", text, "'"));
}

std::string OfProcess(pid_t pid, const char* file) {
  std::ifstream stream(absl::StrCat("/proc/", pid, "/", file));
  std::string text;
  for (std::string line; std::getline(stream, line);) absl::StrAppend(&text, line, "\n");
  return text;
}

// Hydra names no job. Its process is the first ancestor that is not a wrapper of this rank.
std::string LauncherProcess(const Names& names) {
  const std::string own = absl::StrCat(names.rank, "=", Text(names.rank), std::string(1, '\0'));
  pid_t pid = getppid();
  while (absl::StrContains(OfProcess(pid, "environ"), own)) {
    const std::string status = OfProcess(pid, "status");
    const size_t at = status.find("\nPPid:");
    if (at == std::string::npos) break;
    pid = static_cast<pid_t>(std::strtol(&status[at + 6], nullptr, 10));
  }
  return absl::StrCat("pid ", pid);
}

absl::StatusOr<Launch> Read(const Names& names) {
  Launch launch;
  SHARDLINE_ASSIGN_OR_RETURN(launch.size, Number(names.size));
  SHARDLINE_ASSIGN_OR_RETURN(launch.rank, Number(names.rank));
  if (launch.rank >= launch.size) {
    return absl::InvalidArgumentError(
        absl::StrCat(names.rank, " is ", launch.rank, ", but ", names.size, " is ", launch.size));
  }
  SHARDLINE_ASSIGN_OR_RETURN(const int local_size, Number(names.local_size, 0));
  launch.one_host = launch.size == 1 || local_size == (&names == &kSlurm ? 1 : launch.size);
  SHARDLINE_ASSIGN_OR_RETURN(launch.local_rank, Number(names.local_rank, 0));
  for (const char* name : names.job) {
    if (const std::string part = Text(name); !part.empty())
      absl::StrAppend(&launch.name, part, " ");
  }
  if (launch.name.empty() && launch.one_host) launch.name = LauncherProcess(names);
  return launch;
}

}  // namespace

absl::StatusOr<Launch> FindLaunch() {
  for (const Names& names : kLaunchers) {
    // srun --mpi=pmi2 sets Hydra's too, and Slurm's own say more.
    if (&names == &kHydra && Text(names.local_rank).empty() && !Text(kSlurm.size).empty()) continue;
    if (!Text(names.size).empty()) return Read(names);
  }
  for (const char* name : {"RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID"}) {
    if (!Text(name).empty()) {
      return absl::InvalidArgumentError(absl::StrCat(
          name, " is set, but no variable gives the number of tasks. Set RANK and WORLD_SIZE"));
    }
  }
  return Launch();
}

}  // namespace shardline
