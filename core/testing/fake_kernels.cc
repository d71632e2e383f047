#include "core/testing/fake_kernels.h"

#include <atomic>
#include <span>

#include "core/cuda/cuda_adafactor.h"
#include "core/cuda/cuda_blocks.h"

namespace shardline {
namespace {

struct HostBlock {
  int32_t index() const { return number; }
  static int32_t Peek(const int32_t* pointer) {
    return std::atomic_ref(*const_cast<int32_t*>(pointer));
  }

  static void Add(double* to, double value) { *to += value; }

  template <typename Body>
  static void Each(Body body) {
    for (int thread = kBlockThreads - 1; thread >= 0; --thread) body(thread);
  }

  template <typename Body, typename Use>
  static void Sum(Body body, Use use) {
    double sum = 0;
    Each([&](int thread) { sum += body(thread); });
    use(sum);
  }

  int32_t number;
};

class Accesses : public std::vector<Access> {
 public:
  explicit Accesses(const ConvertLaunch& launch) {
    for (const ConvertJob& job : Jobs(launch.table)) {
      for (int row = 0; row < job.rows; ++row) {
        Add(job.from + row * job.from_stride, job.count, false);
        Add(job.to + row * job.to_stride, job.count, true);
      }
    }
  }

  explicit Accesses(const SumLaunch& launch) {
    Add(launch.tile_squares, launch.table.tiles(), true);
    for (const SumJob& job : Jobs(launch.table)) {
      for (int row = 0; row < job.rows; ++row) {
        Add(job.first_row + row * job.row_stride, job.count, false);
      }
      Add(job.to, job.count, true);
      Add(job.squares, 1, true);
    }
  }

  explicit Accesses(const RefreshLaunch& launch) {
    for (const RefreshJob& job : Jobs(launch.table)) {
      Add(job.weight, job.count, false);
      Add(job.master, job.count, true);
    }
  }

  explicit Accesses(const UpdateLaunch& launch) {
    Add(launch.state, 1, false);
    Add(launch.coefficients, launch.table.size, true);
    for (const UpdateJob& job : Jobs(launch.table)) {
      Add(job.gradient, job.count, false);
      Add(job.weight, job.count, true);
      for (const Elements state : {Elements{job.master}, job.first_moment, job.second_moment}) {
        Add(state, job.count, true);
      }
      Add(job.steps, 1, true);
    }
  }

  explicit Accesses(const AdafactorLaunch& launch) {
    for (const AdafactorTask& task : Jobs(launch.table)) {
      const AdafactorJob& job = task.job;
      Add(job.gradient, job.own.size(), launch.stage == AdafactorStage::kWrite);
      Add(job.weight, job.own.size(), false);
      Add(job.master, job.own.size(), false);
      Add(job.row_factors, job.rows(), true);
      Add(job.column_factors, job.columns(), true);
      Add(job.weight_rms, 1, true);
      Add(job.sums, job.sum_floats(), true);
      Add(job.update_squares, 1, true);
      Add(job.scratch, job.scratch_floats(), true);
    }
  }

  explicit Accesses(const TotalLaunch& launch) {
    if (launch.count > 0) Add(launch.values, (launch.count - 1) * launch.stride + 1, false);
    Add(launch.total, 1, true);
  }

  explicit Accesses(const SquaresLaunch& launch) {
    Add(launch.values, launch.count, false);
    Add(launch.limbs, kLimbs, true);
  }

  explicit Accesses(const DecideLaunch& launch) {
    Add(launch.squares, 1, false);
    Add(launch.failed, 1, false);
    Add(launch.state, 1, true);
  }

 private:
  template <typename Job>
  static std::span<const Job> Jobs(const JobTable<Job>& table) {
    return std::span(table.jobs).first(table.size);
  }

  template <typename T>
  void Add(const T* data, int64_t count, bool writes) {
    if (data != nullptr) push_back({data, count * static_cast<int64_t>(sizeof(T)), writes});
  }

  void Add(Elements elements, int64_t count, bool writes) {
    Add(static_cast<const char*>(elements.data), BytesOf(elements.dtype, count), writes);
  }
};

// Blocks and threads run from the last to the first, since a GPU promises no order.
template <typename Launch, void (*Kernel)(const HostBlock&, const Launch&)>
FakeKernel::Work Prepare(const void* argument, int32_t blocks) {
  const Launch& launch = *static_cast<const Launch*>(argument);
  return {Accesses(launch), [launch, blocks] {
            for (int32_t block = blocks - 1; block >= 0; --block) Kernel({block}, launch);
          }};
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a name and a type.
#define SHARDLINE_ENTRY(Name, Launch) {"Shardline" #Name, Prepare<Launch, gpu::Name<HostBlock>>},
constexpr FakeKernel kKernels[] = {SHARDLINE_CUDA_KERNELS(SHARDLINE_ENTRY)};
#undef SHARDLINE_ENTRY

}  // namespace

const FakeKernel* FindFakeKernel(std::string_view name) {
  for (const FakeKernel& kernel : kKernels) {
    if (kernel.name == name) return &kernel;
  }
  return nullptr;
}

}  // namespace shardline
