#ifndef SHARDLINE_COMM_START_LAUNCHER_H_
#define SHARDLINE_COMM_START_LAUNCHER_H_

#include <string>

#include "absl/status/statusor.h"

namespace shardline {

// What a launcher's variables say of this process.
struct Launch {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  bool one_host = true;
  // The same on all ranks, and different for another job or a restart. Empty if none is given.
  std::string name;
};

// Knows torchrun, the mpirun of Open MPI, MPICH and MVAPICH, and srun. A task of a larger job is
// never taken for a lone rank.
absl::StatusOr<Launch> FindLaunch();

}  // namespace shardline

#endif  // SHARDLINE_COMM_START_LAUNCHER_H_
