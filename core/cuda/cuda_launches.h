#ifndef SHARDLINE_CORE_CUDA_CUDA_LAUNCHES_H_
#define SHARDLINE_CORE_CUDA_CUDA_LAUNCHES_H_

#include <array>
#include <cstdint>

#include "core/kernels/adafactor_job.h"
#include "core/kernels/coefficients.h"
#include "core/kernels/jobs.h"
#include "core/kernels/step_state.h"

// The arguments of the CUDA kernels. Each kernel takes one struct by value, so a launch of many
// jobs needs no copy to the device.

namespace shardline {

constexpr int kBlockThreads = 256;
constexpr int kQuad = 4;  // The elements of one vector load.
constexpr int kQuadsPerThread = 4;
// One block of threads works on one tile of one job.
constexpr int64_t kTileElements = int64_t{kBlockThreads} * kQuadsPerThread * kQuad;
constexpr int64_t kMaxArgumentBytes = 4096;

// The jobs of one launch, and the tiles that each has.
template <typename Job>
struct JobTable {
  // Leaves room for the rest of a launch's arguments.
  static constexpr int kCapacity = (kMaxArgumentBytes - 64) / (sizeof(Job) + sizeof(int32_t));

  int32_t tiles() const { return size == 0 ? 0 : end_tile[size - 1]; }

  int32_t size = 0;
  std::array<int32_t, kCapacity> end_tile;  // Of each job, counted through the launch.
  std::array<Job, kCapacity> jobs;
};

// What a launch that sums may write in its stream's scratch memory: a double for each tile.
constexpr int32_t kMaxSumTiles = 1 << 15;
constexpr int64_t kScratchBytes = kMaxSumTiles * sizeof(double);

// The arguments for the methods of Kernels, which state what each does.
struct ConvertLaunch {
  JobTable<ConvertJob> table;
};

struct SumLaunch {
  JobTable<SumJob> table;
  double* tile_squares;
};

struct RefreshLaunch {
  JobTable<RefreshJob> table;
};

struct UpdateLaunch {
  JobTable<UpdateJob> table;
  const StepState* state;
  Coefficients* coefficients;  // Scratch, for each job.
};

// One stage of a job. It has `count` units, and each takes a thread, or else a block that shares
// it.
struct AdafactorTask {
  AdafactorJob job;
  int64_t count;
  bool shares_units;
};

struct AdafactorLaunch {
  JobTable<AdafactorTask> table;
  AdafactorStage stage;
};

struct TotalLaunch {
  const double* values;
  int64_t count;
  double* total;
  int64_t stride;
};

struct SquaresLaunch {
  const float* values;
  int64_t count;
  double* limbs;
  int32_t blocks;
};

struct DecideLaunch {
  const double* squares;
  StepRules rules;
  StepState* state;
  const int32_t* failed;
};

// Each kernel's name and arguments. cuda_blocks.h or cuda_adafactor.h has its function.
#define SHARDLINE_CUDA_KERNELS(X)       \
  X(ConvertTile, ConvertLaunch)         \
  X(ConvertTileByBlocks, ConvertLaunch) \
  X(SumTileByBlocks, SumLaunch)         \
  X(SumTile, SumLaunch)                 \
  X(FinishSum, SumLaunch)               \
  X(RefreshTile, RefreshLaunch)         \
  X(PrepareUpdate, UpdateLaunch)        \
  X(UpdateTile, UpdateLaunch)           \
  X(UpdateTileByBlocks, UpdateLaunch)   \
  X(AdafactorUnits, AdafactorLaunch)    \
  X(TotalValues, TotalLaunch)           \
  X(AddExactSquares, SquaresLaunch)     \
  X(DecideOnce, DecideLaunch)

}  // namespace shardline

// cuda_image.cu, compiled.
extern "C" const unsigned long long kShardlineCudaImage[];  // NOLINT(google-runtime-int)

#endif  // SHARDLINE_CORE_CUDA_CUDA_LAUNCHES_H_
