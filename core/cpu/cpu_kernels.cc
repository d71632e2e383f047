#include "core/cpu/cpu_kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "core/base/math.h"
#include "core/base/thread_pool.h"
#include "core/kernels/adafactor_job.h"
#include "core/kernels/exact_sum.h"

namespace shardline {
namespace {

constexpr int64_t kPieceElements = 1024 * kBlockElements;

// The part of a job that one thread takes at a time.
struct Piece {
  size_t job;
  int64_t begin;
  int64_t count;
};

template <typename Job>
std::vector<Piece> Cut(const std::vector<Job>& jobs) {
  std::vector<Piece> pieces;
  for (size_t job = 0; job < jobs.size(); ++job) {
    for (int64_t begin = 0; begin < jobs[job].count; begin += kPieceElements) {
      pieces.push_back({job, begin, std::min(kPieceElements, jobs[job].count - begin)});
    }
  }
  return pieces;
}

void Advance(Elements& elements, int64_t count) { elements = elements + count; }
void Advance(int64_t& index, int64_t count) { index += count; }
void Advance(Dither& dither, int64_t count) { dither.first += count; }

template <typename T>
void Advance(T*& pointer, int64_t count) {
  if (pointer != nullptr) pointer += count;
}

// The job that does only `piece`. `arrays` are the job's members that follow the elements.
template <typename Job, typename... Array>
Job Narrow(const std::vector<Job>& jobs, const Piece& piece, Array Job::*... arrays) {
  Job job = jobs[piece.job];
  (Advance(job.*arrays, piece.begin), ...);
  job.count = piece.count;
  return job;
}

std::vector<ConvertJob> RowByRow(const std::vector<ConvertJob>& jobs) {
  std::vector<ConvertJob> rows;
  for (const ConvertJob& job : jobs) {
    for (int row = 0; row < job.rows; ++row) rows.push_back(job.Row(row));
  }
  return rows;
}

std::vector<AdafactorPiece> CutPass(const AdafactorPass& pass) {
  std::vector<AdafactorPiece> pieces;
  for (const AdafactorJob& job : pass.jobs) {
    const auto [units, terms] = job.WorkOf(pass.stage);
    int64_t most = CeilDiv(kPieceElements, std::max<int64_t>(terms, 1));
    // The columns of a strip are read along its rows, which should not be cut short.
    if (pass.stage == AdafactorStage::kStrips) most = std::max<int64_t>(most, 4096);
    for (int64_t begin = 0; begin < units; begin += most) {
      pieces.push_back({pass.stage, &job, {begin, std::min(units, begin + most)}});
    }
  }
  return pieces;
}

template <typename Work>
void Launch(Stream& stream, Work work) {
  stream.Enqueue([work = std::move(work)] {
    work();
    return absl::OkStatus();
  });
}

class CpuKernels final : public Kernels {
 public:
  CpuKernels(const VectorOps& ops, int threads) : ops_(ops), pool_(threads) {}

  void Copy(Stream& stream, const void* from, void* to, int64_t bytes) override {
    if (bytes > 0) Launch(stream, [=] { std::memcpy(to, from, bytes); });
  }

  void Fill(Stream& stream, void* to, uint8_t byte, int64_t bytes) override {
    if (bytes > 0) Launch(stream, [=] { std::memset(to, byte, bytes); });
  }

  void Convert(Stream& stream, std::vector<ConvertJob> jobs) override {
    Launch(stream, [this, jobs = RowByRow(jobs)] {
      const std::vector<Piece> pieces = Cut(jobs);
      pool_.ParallelFor(std::ssize(pieces), [&](int64_t i) {
        ops_.convert(
            Narrow(jobs, pieces[i], &ConvertJob::from, &ConvertJob::to, &ConvertJob::dither));
      });
    });
  }

  void Sum(Stream& stream, std::vector<SumJob> jobs) override {
    Launch(stream, [this, jobs = std::move(jobs)] {
      const std::vector<Piece> pieces = Cut(jobs);
      std::vector<double> squares(pieces.size());
      pool_.ParallelFor(std::ssize(pieces), [&](int64_t i) {
        squares[i] = ops_.sum(Narrow(jobs, pieces[i], &SumJob::first_row, &SumJob::to));
      });
      for (const SumJob& job : jobs) {
        if (job.squares != nullptr && !job.add_squares) *job.squares = 0;
      }
      for (size_t i = 0; i < pieces.size(); ++i) {
        if (double* total = jobs[pieces[i].job].squares) *total += squares[i];
      }
    });
  }

  void Refresh(Stream& stream, RefreshJob job) override {
    Launch(stream, [this, job] { ops_.refresh(job); });
  }

  void AddSquares(Stream& stream, const float* values, int64_t count, double* limbs) override {
    Launch(stream, [=, this] {
      std::vector<std::array<double, kLimbs>> sums(CeilDiv(count, kPieceElements));
      pool_.ParallelFor(std::ssize(sums), [&](int64_t piece) {
        const int64_t end = std::min(count, (piece + 1) * kPieceElements);
        for (int64_t i = piece * kPieceElements; i < end; i += kBlockElements) {
          AddBlockSquares(values, i, count, sums[piece].data());
        }
      });
      for (const auto& sum : sums) {
        for (int limb = 0; limb < kLimbs; ++limb) limbs[limb] += sum[limb];
      }
    });
  }

  void Total(Stream& stream, const double* values, int64_t count, int64_t stride,
             double* total) override {
    Launch(stream, [=] {
      double sum = 0;
      for (int64_t i = 0; i < count; ++i) sum += values[i * stride];
      *total = sum;
    });
  }

  void Decide(Stream& stream, const double* squares, StepRules rules, StepState* state) override {
    Launch(stream, [=] { DecideStep(*squares, rules, *state); });
  }

  void Update(Stream& stream, std::vector<UpdateJob> jobs, const StepState* state) override {
    Launch(stream, [this, jobs = std::move(jobs), state] {
      if (state->skipped != 0) return;
      for (const UpdateJob& job : jobs) {
        if (job.counts_steps()) ++*job.steps;
      }
      const std::vector<Piece> pieces = Cut(jobs);
      pool_.ParallelFor(std::ssize(pieces), [&](int64_t i) {
        const UpdateJob job =
            Narrow(jobs, pieces[i], &UpdateJob::gradient, &UpdateJob::weight, &UpdateJob::master,
                   &UpdateJob::first_moment, &UpdateJob::second_moment, &UpdateJob::first);
        ops_.update(job, state->gradient_scale, job.Step(state->steps));
      });
    });
  }

  void Adafactor(Stream& stream, const AdafactorPass& pass) override {
    Launch(stream, [this, pass] {
      const std::vector<AdafactorPiece> pieces = CutPass(pass);
      pool_.ParallelFor(std::ssize(pieces), [&](int64_t i) { ops_.adafactor(pieces[i]); });
    });
  }

 private:
  const VectorOps ops_;
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Kernels> MakeCpuKernels(const VectorOps& ops, int threads) {
  return std::make_unique<CpuKernels>(ops, threads);
}

}  // namespace shardline
