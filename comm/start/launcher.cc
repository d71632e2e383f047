#include "comm/start/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status_macros.h"

namespace shardline {
namespace {

// The names of one launcher's variables. Null stands for one that it does not have.
struct Variables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  std::array<const char*, 4> job;  // Together they name the job.
};

constexpr Variables kTorchrun = {
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}};
constexpr Variables kOpenMpi = {"OMPI_COMM_WORLD_RANK",
                                "OMPI_COMM_WORLD_SIZE",
                                "OMPI_COMM_WORLD_LOCAL_RANK",
                                "OMPI_COMM_WORLD_LOCAL_SIZE",
                                {"PMIX_NAMESPACE"}};
constexpr Variables kMvapich = {"MV2_COMM_WORLD_RANK",
                                "MV2_COMM_WORLD_SIZE",
                                "MV2_COMM_WORLD_LOCAL_RANK",
                                "MV2_COMM_WORLD_LOCAL_SIZE",
                                {"MPIRUN_ID"}};
constexpr Variables kHydra = {
    "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"PMI_JOBID"}};
// MVAPICH sets Hydra's variables too, so it comes first.
constexpr std::array kMpis = {&kOpenMpi, &kMvapich, &kHydra};
// The launchers that set these give no size.
constexpr std::array kBareRanks = {"PMIX_RANK", "PMI_ID", "PALS_RANKID"};

std::string TextOf(const char* name) {
  const char* text = name == nullptr ? nullptr : std::getenv(name);  // NOLINT(concurrency-*)
  return text == nullptr ? "" : text;
}

// Returns null if none is set.
const char* FirstSet(const std::vector<const char*>& names) {
  const auto set = std::ranges::find_if(names, [](const char* x) { return !TextOf(x).empty(); });
  return set == names.end() ? nullptr : *set;
}

absl::Status BadVariable(const auto&... text) {
  return absl::InvalidArgumentError(absl::StrCat(text...));
}

absl::Status NotAnInteger(const char* name) {
  return BadVariable(name, " must be an integer, not '", absl::CHexEscape(TextOf(name)), "'");
}

absl::Status RankWithoutSize(const char* name) {
  return BadVariable(name, " is ", absl::CHexEscape(TextOf(name)),
                     ", but no variable gives the number of tasks. Set RANK, WORLD_SIZE, "
                     "MASTER_ADDR and MASTER_PORT");
}

std::vector<std::string> ProcessFile(pid_t pid, const char* file, char separator) {
  std::ifstream stream(absl::StrCat("/proc/", pid, "/", file));
  std::vector<std::string> entries;
  for (std::string entry; std::getline(stream, entry, separator);) entries.push_back(entry);
  return entries;
}

// The launcher's process is the first ancestor that is not a wrapper of this rank, such as a shell.
pid_t LauncherProcess(const Variables& names) {
  const auto is_wrapper = [&](pid_t pid) {
    const std::vector<std::string> environment = ProcessFile(pid, "environ", '\0');
    return std::ranges::all_of(std::array{names.rank, names.size}, [&](const char* name) {
      return std::ranges::count(environment, absl::StrCat(name, "=", TextOf(name))) > 0;
    });
  };
  pid_t pid = getppid();
  while (is_wrapper(pid)) {
    pid_t parent = 0;
    for (const std::string& line : ProcessFile(pid, "status", '\n')) {
      if (line.starts_with("PPid:") && absl::SimpleAtoi(line.substr(5), &parent)) break;
    }
    pid = parent;
  }
  return pid;
}

// `hosts` is their number, if the launcher gives that and not the number of ranks on this one.
absl::StatusOr<Launch> ReadLaunch(const Variables& names, std::optional<int> hosts = {}) {
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<int> rank, IntegerVariable(names.rank));
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<int> size, IntegerVariable(names.size));
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<int> local_rank,
                             IntegerVariable(names.local_rank));
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<int> local_size,
                             IntegerVariable(names.local_size));
  if (!size) return BadVariable(names.rank, " is set, but ", names.size, " is not");
  if (*size < 1) return BadVariable(names.size, " must be at least 1, not ", *size);
  // A launcher's only task is rank 0, whatever its other variables say.
  if (*size == 1 && &names != &kTorchrun) return Launch();
  if (!rank && *size > 1) {
    return BadVariable(names.size, " says that there are ", *size, " tasks, but ", names.rank,
                       " is not set");
  }
  if (rank && (*rank < 0 || *rank >= *size)) {
    return BadVariable(names.rank, " is ", *rank, ", but ", names.size, " is ", *size);
  }
  // People set LOCAL_RANK by hand to choose a GPU, so it may exceed the size.
  if (local_rank && (*local_rank < 0 || (*local_rank >= *size && &names != &kTorchrun))) {
    return BadVariable(names.local_rank, " is ", *local_rank, ", but ", names.size, " is ", *size);
  }
  Launch launch = {.rank = rank.value_or(0),
                   .size = *size,
                   .local_rank = local_rank,
                   .one_host = *size == 1 || local_size == size || hosts == 1};
  std::vector<std::string> parts;
  for (const char* name : names.job) {
    if (std::string part = TextOf(name); !part.empty()) parts.push_back(std::move(part));
  }
  // Hydra names no job, but on one host its process tells one job from another.
  if (parts.empty() && launch.one_host) parts = {absl::StrCat("pid ", LauncherProcess(names))};
  launch.name = absl::StrJoin(parts, " ");
  return launch;
}

const char* SlurmJobId() { return FirstSet({"SLURM_JOB_ID", "SLURM_JOBID"}); }
const char* SlurmStepId() { return FirstSet({"SLURM_STEP_ID", "SLURM_STEPID"}); }

// A batch script also has SLURM_NTASKS and SLURM_PROCID=0, but it runs only once.
bool InSlurmStep() {
  // Higher ids stand for a batch script, salloc's shell or an ssh login.
  constexpr int64_t kLastStepId = 0xFFFFFFF0;
  if (int64_t id = 0; absl::SimpleAtoi(TextOf(SlurmStepId()), &id)) {
    return id >= 0 && id <= kLastStepId;
  }
  const std::string task = TextOf("SLURM_PROCID");
  return !TextOf("SLURM_STEP_NUM_TASKS").empty() || (!task.empty() && task != "0");
}

const char* SlurmStepSize() {
  return InSlurmStep() ? FirstSet({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}) : nullptr;
}

const char* AnyLaunchersSize() {
  return FirstSet({kOpenMpi.size, kMvapich.size, kHydra.size, SlurmStepSize()});
}

absl::StatusOr<Launch> ReadSlurmStep() {
  if (!InSlurmStep()) return Launch();
  const char* size = SlurmStepSize();
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<int> task, IntegerVariable("SLURM_PROCID"));
  if (size == nullptr && task.value_or(0) == 0) return Launch();
  for (const char* name : {SlurmJobId(), SlurmStepId()}) {
    // Slurm's ids are unsigned, and need not fit in an int.
    if (int64_t id = 0; name != nullptr && !absl::SimpleAtoi(TextOf(name), &id))
      return NotAnInteger(name);
  }
  SHARDLINE_ASSIGN_OR_RETURN(const std::optional<int> hosts,
                             IntegerVariable(FirstSet({"SLURM_STEP_NUM_NODES", "SLURM_NNODES"})));
  const Variables names = {"SLURM_PROCID",
                           size == nullptr ? "SLURM_STEP_NUM_TASKS" : size,
                           "SLURM_LOCALID",
                           nullptr,
                           {SlurmJobId(), SlurmStepId()}};
  SHARDLINE_ASSIGN_OR_RETURN(Launch launch, ReadLaunch(names, hosts));
  launch.by_srun = true;
  return launch;
}

// Returns "gpu007" for "gpu[007-009,12],x[1-2]y[3-4]", and nothing for a malformed list.
std::optional<std::string> FirstOfHostList(std::string_view list) {
  const auto is_number = [](std::string_view text) {
    return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
  };
  std::string firsts;  // The list, with each pair of brackets replaced by its first number.
  for (; !list.empty(); list.remove_prefix(1)) {
    if (absl::ascii_isalnum(list[0]) || absl::StrContains("_.:-,", list[0])) {
      firsts += list[0];
      continue;
    }
    const size_t close = list.find(']');
    if (list[0] != '[' || close == list.npos) return std::nullopt;
    const std::vector<std::string_view> numbers =
        absl::StrSplit(list.substr(1, close - 1), absl::ByAnyChar(",-"));
    if (!std::ranges::all_of(numbers, is_number)) return std::nullopt;
    firsts += numbers[0];
    list.remove_prefix(close);
  }
  const std::vector<std::string> hosts = absl::StrSplit(firsts, ',');
  return std::ranges::count(hosts, "") == 0 ? std::optional(hosts[0]) : std::nullopt;
}

}  // namespace

absl::StatusOr<Launch> FindTasks() {
  // mpirun comes before srun, since it may run within a Slurm step.
  for (const Variables* names : kMpis) {
    if (FirstSet({names->rank, names->size}) == nullptr) continue;
    // srun --mpi=pmi2 sets Hydra's rank and size too, and Slurm's own variables say more.
    if (names == &kHydra && TextOf(names->local_rank).empty()) {
      if (auto step = ReadSlurmStep(); !step.ok() || step->size > 1) return step;
    }
    SHARDLINE_ASSIGN_OR_RETURN(Launch launch, ReadLaunch(*names));
    launch.name = absl::StripAsciiWhitespace(TextOf(SlurmJobId()) + " " + launch.name);
    return launch;
  }
  SHARDLINE_ASSIGN_OR_RETURN(Launch step, ReadSlurmStep());
  if (step.size > 1) return step;
  for (const char* name : kBareRanks) {
    SHARDLINE_ASSIGN_OR_RETURN(const std::optional<int> rank, IntegerVariable(name));
    if (rank.value_or(0) != 0) return RankWithoutSize(name);
  }
  return step;
}

absl::StatusOr<Launch> FindLaunch() {
  if (!TextOf(kTorchrun.size).empty()) return ReadLaunch(kTorchrun);
  const char* rank = FirstSet({kTorchrun.rank, kBareRanks[0], kBareRanks[1], kBareRanks[2]});
  if (rank != nullptr && AnyLaunchersSize() == nullptr) return RankWithoutSize(rank);
  return FindTasks();
}

std::optional<std::string> SignOfOtherTasks() {
  const char* slurm = SlurmStepSize() == nullptr ? "SLURM_NTASKS" : SlurmStepSize();
  for (const char* name : {kTorchrun.size, kOpenMpi.size, kMvapich.size, kHydra.size, slurm}) {
    if (int size = 0; absl::SimpleAtoi(TextOf(name), &size) && size > 1) return name;
  }
  if (const std::string rank = TextOf(kTorchrun.rank); !rank.empty() && rank != "0" && rank != "-1")
    return kTorchrun.rank;
  const char* bare = FirstSet({kBareRanks.begin(), kBareRanks.end()});
  if (bare == nullptr || AnyLaunchersSize() != nullptr) return std::nullopt;
  return bare;
}

absl::StatusOr<std::optional<std::string>> FirstSlurmHost(bool of_step) {
  const char* name =
      FirstSet({of_step ? "SLURM_STEP_NODELIST" : nullptr, "SLURM_JOB_NODELIST", "SLURM_NODELIST"});
  if (name == nullptr) return std::nullopt;
  if (std::optional<std::string> host = FirstOfHostList(TextOf(name))) return host;
  return BadVariable(name, " is not a list of hosts: '", absl::CHexEscape(TextOf(name)),
                     "'. Set MASTER_ADDR");
}

absl::StatusOr<std::optional<int>> IntegerVariable(const char* name) {
  if (TextOf(name).empty()) return std::nullopt;
  if (int number = 0; absl::SimpleAtoi(TextOf(name), &number)) return number;
  return NotAnInteger(name);
}

}  // namespace shardline
