#ifndef SHARDLINE_CORE_CUDA_CUDA_ADAFACTOR_H_
#define SHARDLINE_CORE_CUDA_CUDA_ADAFACTOR_H_

#include <cstdint>

#include "core/cuda/cuda_blocks.h"
#include "core/kernels/adafactor_job.h"

// What one block of Adafactor's kernel does, in the terms of cuda_blocks.h.

namespace shardline::gpu {

template <typename T>
SHARDLINE_HOST_DEVICE float LoadFloats(const T* from, int64_t /*count*/) {
  return Widen(*from);
}

SHARDLINE_HOST_DEVICE void StoreFloats(float value, float* to, int64_t /*count*/) { *to = value; }

template <typename T>
SHARDLINE_HOST_DEVICE float RoundedAs(const T* /*like*/, float value) {
  return Widen(Narrow<T>(value));
}

#define SHARDLINE_RULE SHARDLINE_HOST_DEVICE
#define SHARDLINE_TERM
#include "core/kernels/adafactor_rules.inc"
#undef SHARDLINE_TERM
#undef SHARDLINE_RULE

// The unit of kStrips. Neighbouring threads read neighbouring elements.
SHARDLINE_HOST_DEVICE void SumStripColumn(const AdafactorJob& job, int64_t unit) {
  const Interval rows = job.RowsOf(job.own_strips().begin + unit / job.width);
  const int64_t shift = unit % job.width - job.own.begin;
  const int64_t end = std::min(rows.end * job.width + shift, job.own.size());
  int64_t at = rows.begin * job.width + shift;
  float sum = 0;
  for (at += at < 0 ? job.width : 0; at < end; at += job.width) {
    const float value = ScaledGradient(job, at, 1);
    sum = MulAdd(value, value, sum);
  }
  job.strip_sums()[unit] = sum;
}

// Does every `threads`-th term of a unit that runs along memory, and returns their sum.
SHARDLINE_HOST_DEVICE double ShareOfUnit(const AdafactorJob& job, AdafactorStage stage,
                                         int64_t unit, int thread, int threads) {
  const auto add_up = [&](int64_t count, auto term) {
    const int64_t run = int64_t{64} * threads;  // Most GPUs add slowly in fp64.
    double total = 0;
    for (int64_t begin = thread; begin < count; begin += run) {
      const int64_t end = std::min(count, begin + run);
      float sum = 0;
      for (int64_t i = begin; i < end; i += threads) sum += term(i, 1);
      total += sum;
    }
    return total;
  };
  return WithPointer(job.weight,
                     [&](auto* weights) { return AlongMemory(job, stage, unit, weights, add_up); });
}

template <typename Block>
SHARDLINE_HOST_DEVICE void AdafactorUnits(const Block& block, const AdafactorLaunch& launch) {
  const int number = FindTile(launch.table, block.index()).job;
  const AdafactorTask& task = launch.table.jobs[number];
  const AdafactorJob& job = task.job;
  const AdafactorStage stage = launch.stage;
  const int64_t tile = block.index() - FirstTile(launch.table, number);
  if (task.shares_units) {
    block.Sum([&](int thread) { return ShareOfUnit(job, stage, tile, thread, kBlockThreads); },
              [&](double sum) { KeepSum(job, stage, tile, sum); });
    return;
  }
  block.Each([&](int thread) {
    const int64_t unit = tile * kBlockThreads + thread;
    if (unit >= task.count) return;
    if (RunsAlongMemory(stage))
      return KeepSum(job, stage, unit, ShareOfUnit(job, stage, unit, 0, 1));
    if (stage == AdafactorStage::kStrips) return SumStripColumn(job, unit);
    stage == AdafactorStage::kColumns ? SumStrips(job, unit) : AdvanceFactor(job, unit);
  });
}

}  // namespace shardline::gpu

#endif  // SHARDLINE_CORE_CUDA_CUDA_ADAFACTOR_H_
