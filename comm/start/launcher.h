// Reads what a launcher's environment variables say of this process, for Python and for the SDK.
//
// An empty variable counts as unset, and a malformed one gives an InvalidArgument error that names
// it. No thread may change the environment during a call.

#ifndef SHARDLINE_COMM_START_LAUNCHER_H_
#define SHARDLINE_COMM_START_LAUNCHER_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace shardline {

// This process's part in its job. The default is a process that was started alone.
struct Launch {
  int rank = 0;
  int size = 1;
  // The rank's number on its host, if the launcher gives one.
  std::optional<int> local_rank;
  // Whether the launcher says that all ranks are on one host.
  bool one_host = true;
  bool by_srun = false;
  // The same on all ranks, and different for another job or a restart. Empty if none is given.
  std::string name;
};

// The job of srun, or of the mpirun of Open MPI, MVAPICH or Hydra (MPICH and Intel MPI). It ignores
// torchrun's variables, for a caller that merges those with arguments of its own.
absl::StatusOr<Launch> FindTasks();

// The job that RANK and WORLD_SIZE describe, as under torchrun, or else that of FindTasks. A rank
// without a size is an error, so that a task of a larger job is never taken for a lone rank.
absl::StatusOr<Launch> FindLaunch();

// The name of a variable which suggests that this process was not started alone, if there is one.
std::optional<std::string> SignOfOtherTasks();

// The first host of the Slurm job, if this is one, or with `of_step` that of srun's step.
absl::StatusOr<std::optional<std::string>> FirstSlurmHost(bool of_step);

// The value of the variable `name`, if it is set. A null name counts as unset.
absl::StatusOr<std::optional<int>> IntegerVariable(const char* name);

}  // namespace shardline

#endif  // SHARDLINE_COMM_START_LAUNCHER_H_
