// MakeCudaKernels, which cuda_stream.h declares.

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "core/base/math.h"
#include "core/base/status_macros.h"
#include "core/cuda/cuda_launches.h"
#include "core/cuda/cuda_pinning.h"
#include "core/cuda/cuda_stream.h"

namespace shardline {
namespace {

constexpr int32_t kMaxTiles = std::numeric_limits<int32_t>::max();  // CUDA's limit on a grid.

template <typename Launch>
struct Kernel {
  static_assert(sizeof(Launch) <= kMaxArgumentBytes);
  CUfunction function = nullptr;
};

template <typename Job>
int64_t TilesOf(const Job& job) {
  return CeilDiv(job.count, kTileElements);
}
int64_t TilesOf(const ConvertJob& job) { return job.rows * CeilDiv(job.count, kTileElements); }
int64_t TilesOf(const AdafactorTask& task) {
  return task.shares_units ? task.count : CeilDiv(task.count, kBlockThreads);
}

// Fills `table` with the jobs, and calls `launch` each time it is full and at the end.
template <typename Job, typename Function>
void InBatches(const std::vector<Job>& jobs, int32_t max_tiles, JobTable<Job>& table,
               Function launch) {
  for (const Job& job : jobs) {
    const auto tiles = static_cast<int32_t>(TilesOf(job));
    if (table.size == JobTable<Job>::kCapacity || tiles > max_tiles - table.tiles()) {
      launch();
      table.size = 0;
    }
    table.end_tile[table.size] = table.tiles() + tiles;
    table.jobs[table.size++] = job;
  }
  launch();
}

// Those of `jobs` that go by blocks, or the others. Each kind has its own kernel.
template <typename Job>
std::vector<Job> OfKind(bool by_blocks, std::vector<Job> jobs) {
  std::erase_if(jobs, [&](const Job& job) { return job.goes_by_blocks() != by_blocks; });
  return jobs;
}

// Cuts jobs that have more tiles than the scratch memory has room for. Each piece but the last
// fills a launch, so no two add to their squares at once.
std::vector<SumJob> CutToFit(const std::vector<SumJob>& jobs) {
  constexpr int64_t kMost = kMaxSumTiles * kTileElements;
  std::vector<SumJob> pieces;
  for (SumJob job : jobs) {
    for (; job.count > kMost; job.count -= kMost) {
      pieces.emplace_back(job).count = kMost;
      job.first_row = job.first_row + kMost;
      job.to = job.to + kMost;
      job.add_squares = true;
    }
    pieces.push_back(job);
  }
  return pieces;
}

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(std::shared_ptr<CudaContext> context) : context_(std::move(context)) {}

  ~CudaKernels() override {
    if (module_ == nullptr) return;
    context_->Release([module = module_](const CudaApi& api) {
      return api.Check(api.cuModuleUnload(module), "unload the kernels");
    });
  }

  // All at once: loading a kernel may wait for the GPU, and so for another rank.
  absl::Status Load() {
    return context_->Call("load Shardline's kernels", [&](const CudaApi& api) {
      CUresult result = api.cuModuleLoadData(&module_, kShardlineCudaImage);
#define SHARDLINE_FIND(Name, Launch) \
  if (result == CUDA_SUCCESS)        \
    result = api.cuModuleGetFunction(&kernels_.Name.function, module_, "Shardline" #Name);
      SHARDLINE_CUDA_KERNELS(SHARDLINE_FIND)
#undef SHARDLINE_FIND
      return result;
    });
  }

  void Copy(Stream& stream, const void* from, void* to, int64_t bytes) override {
    for (int64_t done = 0; done < bytes;) {
      const char* source = static_cast<const char*>(from) + done;
      char* target = static_cast<char*>(to) + done;
      const int64_t piece = BytesInSlab(source, BytesInSlab(target, bytes - done));
      context_->Queue("copy memory", [&](const CudaApi& api) {
        return api.cuMemcpyAsync(DevicePointer(target), DevicePointer(source), piece,
                                 CudaStream::From(stream).handle());
      });
      done += piece;
    }
  }

  void Fill(Stream& stream, void* to, uint8_t byte, int64_t bytes) override {
    if (bytes == 0) return;
    context_->Queue("fill memory", [&](const CudaApi& api) {
      return api.cuMemsetD8Async(DevicePointer(to), byte, bytes, CudaStream::From(stream).handle());
    });
  }

  void Convert(Stream& stream, std::vector<ConvertJob> jobs) override {
    for (const bool by_blocks : {false, true}) {
      const auto kernel = by_blocks ? kernels_.ConvertTileByBlocks : kernels_.ConvertTile;
      ConvertLaunch launch = {};
      InBatches(OfKind(by_blocks, jobs), kMaxTiles, launch.table,
                [&] { Run(stream, kernel, launch.table.tiles(), launch); });
    }
  }

  void Sum(Stream& stream, std::vector<SumJob> jobs) override {
    CudaStream& cuda = CudaStream::From(stream);
    const absl::MutexLock lock(&cuda.scratch_mutex);
    for (const bool by_blocks : {false, true}) {
      const auto kernel = by_blocks ? kernels_.SumTileByBlocks : kernels_.SumTile;
      SumLaunch launch = {.tile_squares = cuda.scratch.as<double>()};
      InBatches(CutToFit(OfKind(by_blocks, jobs)), kMaxSumTiles, launch.table, [&] {
        Run(stream, kernel, launch.table.tiles(), launch);
        Run(stream, kernels_.FinishSum, launch.table.size, launch);
      });
    }
  }

  void Refresh(Stream& stream, RefreshJob job) override {
    RefreshLaunch launch = {};
    InBatches({job}, kMaxTiles, launch.table,
              [&] { Run(stream, kernels_.RefreshTile, launch.table.tiles(), launch); });
  }

  void AddSquares(Stream& stream, const float* values, int64_t count, double* limbs) override {
    constexpr int64_t kMostBlocks = 256;  // Each of their threads ends with a few atomics.
    const auto blocks =
        static_cast<int32_t>(std::min(kMostBlocks, CeilDiv(count, kBlockThreads * kBlockElements)));
    Run(stream, kernels_.AddExactSquares, blocks, SquaresLaunch{values, count, limbs, blocks});
  }

  void Total(Stream& stream, const double* values, int64_t count, int64_t stride,
             double* total) override {
    Run(stream, kernels_.TotalValues, 1, TotalLaunch{values, count, total, stride});
  }

  void Decide(Stream& stream, const double* squares, StepRules rules, StepState* state) override {
    Run(stream, kernels_.DecideOnce, 1, DecideLaunch{squares, rules, state, context_->failed()});
  }

  void Update(Stream& stream, std::vector<UpdateJob> jobs, const StepState* state) override {
    CudaStream& cuda = CudaStream::From(stream);
    const absl::MutexLock lock(&cuda.scratch_mutex);
    for (const bool by_blocks : {false, true}) {
      const auto kernel = by_blocks ? kernels_.UpdateTileByBlocks : kernels_.UpdateTile;
      UpdateLaunch launch = {.state = state, .coefficients = cuda.scratch.as<Coefficients>()};
      InBatches(OfKind(by_blocks, jobs), kMaxTiles, launch.table, [&] {
        Run(stream, kernels_.PrepareUpdate, std::min(launch.table.size, 1), launch);
        Run(stream, kernel, launch.table.tiles(), launch);
      });
    }
  }

  void Adafactor(Stream& stream, const AdafactorPass& pass) override {
    constexpr int64_t kMostTermsOfThread = 64;
    std::vector<AdafactorTask> tasks;
    for (const AdafactorJob& job : pass.jobs) {
      const auto [units, terms] = job.WorkOf(pass.stage);
      if (units == 0) continue;
      tasks.push_back({job, units, RunsAlongMemory(pass.stage) && terms > kMostTermsOfThread});
    }
    AdafactorLaunch launch = {.stage = pass.stage};
    InBatches(tasks, kMaxTiles, launch.table,
              [&] { Run(stream, kernels_.AdafactorUnits, launch.table.tiles(), launch); });
  }

 private:
  template <typename Launch>
  void Run(Stream& stream, Kernel<Launch> kernel, int32_t blocks, const Launch& launch) {
    if (blocks == 0) return;
    context_->Queue("launch a kernel", [&](const CudaApi& api) {
      void* argument = const_cast<Launch*>(&launch);
      return api.cuLaunchKernel(kernel.function, blocks, 1, 1, kBlockThreads, 1, 1, 0,
                                CudaStream::From(stream).handle(), &argument, nullptr);
    });
  }

  const std::shared_ptr<CudaContext> context_;
  CUmodule module_ = nullptr;
  struct {
    // NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a name and a type.
#define SHARDLINE_MEMBER(Name, Launch) Kernel<Launch> Name;
    SHARDLINE_CUDA_KERNELS(SHARDLINE_MEMBER)
#undef SHARDLINE_MEMBER
  } kernels_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Kernels>> MakeCudaKernels(std::shared_ptr<CudaContext> context) {
  auto kernels = std::make_unique<CudaKernels>(std::move(context));
  SHARDLINE_RETURN_IF_ERROR(kernels->Load());
  return kernels;
}

}  // namespace shardline
