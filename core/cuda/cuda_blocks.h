#ifndef SHARDLINE_CORE_CUDA_CUDA_BLOCKS_H_
#define SHARDLINE_CORE_CUDA_CUDA_BLOCKS_H_

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/cuda/cuda_launches.h"
#include "core/cuda/cuda_quads.h"
#include "core/cuda/cuda_teams.h"
#include "core/kernels/coefficients.h"
#include "core/kernels/exact_sum.h"
#include "core/kernels/host_device.h"

// What one block of each CUDA kernel does. The host's compiler builds this too, so that tests run
// it without a GPU. A Block has:
//
//   index()          its place in the grid
//   Peek(pointer)    reads host memory that the host may be writing
//   Add(to, value)   adds atomically
//   Each(body)       calls body(thread) for each of its kBlockThreads threads
//   Sum(body, use)   the same, and then calls use(the sum of the results) once. The order of the
//                    additions is fixed

namespace shardline::gpu {

// The part of one job that one block works on.
struct Tile {
  int job;
  int64_t begin;  // In the job's elements.
  int64_t end;
};

// The index in the launch of the first tile of `job`.
template <typename Job>
SHARDLINE_HOST_DEVICE int32_t FirstTile(const JobTable<Job>& table, int job) {
  return job == 0 ? 0 : table.end_tile[job - 1];
}

// The tile of block `index`, which must be below `table.tiles()`.
template <typename Job>
SHARDLINE_HOST_DEVICE Tile FindTile(const JobTable<Job>& table, int32_t index) {
  int job = 0;
  for (int last = table.size - 1; job < last;) {
    const int middle = (job + last) / 2;
    if (table.end_tile[middle] > index) {
      last = middle;
    } else {
      job = middle + 1;
    }
  }
  const int64_t begin = (index - FirstTile(table, job)) * kTileElements;
  const int64_t count = table.jobs[job].count;
  return {job, begin, begin + kTileElements < count ? begin + kTileElements : count};
}

// Calls write(read(index, count), index, count) for each of a thread's quads. A tile that is whole
// and `aligned` has kDepth reads in flight before the first write.
template <int kDepth, typename Read, typename Write>
SHARDLINE_HOST_DEVICE void ForEachQuad(const Tile& tile, int thread, bool aligned, Read read,
                                       Write write) {
  constexpr int64_t kStride = int64_t{kBlockThreads} * kQuad;
  int64_t i = tile.begin + int64_t{thread} * kQuad;
  if (aligned && tile.end - tile.begin == kTileElements) {
    for (int done = 0; done < kQuadsPerThread; done += kDepth, i += kDepth * kStride) {
      decltype(read(i, WholeQuad())) values[kDepth];
      for (int d = 0; d < kDepth; ++d) values[d] = read(i + d * kStride, WholeQuad());
      for (int d = 0; d < kDepth; ++d) write(values[d], i + d * kStride, WholeQuad());
    }
    return;
  }
  for (; i < tile.end; i += kStride) write(read(i, tile.end - i), i, tile.end - i);
}

// Calls body(index) for each block of 64 elements that the thread's team has in the tile.
template <typename Body>
SHARDLINE_HOST_DEVICE void ForEachTeamBlock(const Tile& tile, int thread, Body body) {
  constexpr int64_t kStride = kBlockThreads / kTeam * kBlockElements;
  for (int64_t i = tile.begin + thread / kTeam * kBlockElements; i < tile.end; i += kStride)
    body(i);
}

// The row that block `index` works on, and its `tile` of that. A job's tiles are those of its rows
// in turn.
SHARDLINE_HOST_DEVICE ConvertJob FindRow(const JobTable<ConvertJob>& table, int32_t index,
                                         Tile& tile) {
  tile = FindTile(table, index);
  const ConvertJob& job = table.jobs[tile.job];
  const auto row_tiles = static_cast<int32_t>((job.count + kTileElements - 1) / kTileElements);
  const int32_t row = (index - FirstTile(table, tile.job)) / row_tiles;
  tile.begin -= int64_t{row} * row_tiles * kTileElements;
  tile.end = tile.begin + kTileElements < job.count ? tile.begin + kTileElements : job.count;
  return job.Row(row);
}

// The kernels whose names end in ByBlocks take the jobs that go by blocks. They are apart so that
// their registers do not slow the others.
template <typename Block>
SHARDLINE_HOST_DEVICE void ConvertTileByBlocks(const Block& block, const ConvertLaunch& launch) {
  Tile tile;
  const ConvertJob job = FindRow(launch.table, block.index(), tile);
  block.Each([&](int thread) {
    ForEachTeamBlock(tile, thread, [&](int64_t i) { ConvertBlock(job, i); });
  });
}

template <typename Block>
SHARDLINE_HOST_DEVICE void ConvertTile(const Block& block, const ConvertLaunch& launch) {
  Tile tile;
  const ConvertJob job = FindRow(launch.table, block.index(), tile);
  WithPointer(job.from, [&](auto* from) {
    WithPointer(job.to, [&](auto* to) {
      const auto read = [&](int64_t i, auto n) {
        return from == nullptr ? Quad{} : Load(from + i, n);
      };
      const auto write = [&](Quad value, int64_t i, auto n) {
        for (float& element : value) element *= job.scale;
        if (job.add) {
          const Quad before = Load(to + i, n);
          for (int k = 0; k < kQuad; ++k) value[k] += before[k];
        }
        Store(value, to + i, n);
      };
      block.Each([&](int thread) {
        ForEachQuad<kQuadsPerThread>(tile, thread, IsAligned(from) && IsAligned(to), read, write);
      });
    });
  });
}

// Leaves the sum of the tile's squares in `tile_squares`, for FinishSum.
template <typename Block>
SHARDLINE_HOST_DEVICE void SumTile(const Block& block, const SumLaunch& launch) {
  const Tile tile = FindTile(launch.table, block.index());
  const SumJob job = launch.table.jobs[tile.job];
  auto* to = static_cast<float*>(job.to.data);
  const auto thread_squares = [&](int thread) {
    double squares = 0;
    WithPointer(job.first_row, [&](auto* rows) {
      const auto read = [&](int64_t i, auto n) { return Load(rows + i, n); };
      const auto write = [&](Quad sum, int64_t i, auto n) {
        Quad before = job.add ? Load(to + i, n) : Quad{};
        if (job.in_order) {
          for (int k = 0; k < kQuad; ++k) sum[k] += before[k];
          before = {};
        }
        for (int row = 1; row < job.rows; ++row) {
          const Quad next = Load(rows + row * job.row_stride + i, n);
          for (int k = 0; k < kQuad; ++k) sum[k] += next[k];
        }
        float quad_squares = 0;
        for (int k = 0; k < kQuad; ++k) {
          sum[k] = sum[k] * job.scale + before[k];
          quad_squares = MulAdd(sum[k], sum[k], quad_squares);
        }
        Store(sum, to + i, n);
        squares += quad_squares;
      };
      const bool aligned = IsAligned(rows) && job.row_stride % kQuad == 0 && IsAligned(to);
      ForEachQuad<kQuadsPerThread>(tile, thread, aligned, read, write);
    });
    return squares;
  };
  block.Sum(thread_squares, [&](double squares) { launch.tile_squares[block.index()] = squares; });
}

template <typename Block>
SHARDLINE_HOST_DEVICE void SumTileByBlocks(const Block& block, const SumLaunch& launch) {
  const Tile tile = FindTile(launch.table, block.index());
  const SumJob job = launch.table.jobs[tile.job];
  const auto thread_squares = [&](int thread) {
    double squares = 0;
    ForEachTeamBlock(tile, thread, [&](int64_t i) { squares += SumBlock(job, i); });
    return squares;
  };
  block.Sum(thread_squares, [&](double squares) { launch.tile_squares[block.index()] = squares; });
}

// Calls use(values[0] + values[stride] + ...) once, for `count` values.
template <typename Block, typename Use>
SHARDLINE_HOST_DEVICE void AddUp(const Block& block, const double* values, int64_t count,
                                 int64_t stride, Use use) {
  const auto thread_total = [&](int thread) {
    double total = 0;
    for (int64_t i = thread; i < count; i += kBlockThreads) total += values[i * stride];
    return total;
  };
  block.Sum(thread_total, use);
}

// A block for each job. Atomics would save this launch, but add in no fixed order.
template <typename Block>
SHARDLINE_HOST_DEVICE void FinishSum(const Block& block, const SumLaunch& launch) {
  const SumJob& job = launch.table.jobs[block.index()];
  if (job.squares == nullptr) return;
  const int32_t first = FirstTile(launch.table, block.index());
  AddUp(block, launch.tile_squares + first, launch.table.end_tile[block.index()] - first, 1,
        [&](double squares) { *job.squares = job.add_squares ? *job.squares + squares : squares; });
}

template <typename Block>
SHARDLINE_HOST_DEVICE void TotalValues(const Block& block, const TotalLaunch& launch) {
  AddUp(block, launch.values, launch.count, launch.stride,
        [&](double total) { *launch.total = total; });
}

// Atomics add in no fixed order, which an exact sum does not mind.
template <typename Block>
SHARDLINE_HOST_DEVICE void AddExactSquares(const Block& block, const SquaresLaunch& launch) {
  block.Each([&](int thread) {
    double limbs[kLimbs] = {};
    const int64_t stride = int64_t{launch.blocks} * kBlockThreads * kBlockElements;
    const int64_t first = (int64_t{block.index()} * kBlockThreads + thread) * kBlockElements;
    for (int64_t i = first; i < launch.count; i += stride) {
      AddBlockSquares(launch.values, i, launch.count, limbs);
    }
    for (int limb = 0; limb < kLimbs; ++limb) {
      if (limbs[limb] != 0) block.Add(launch.limbs + limb, limbs[limb]);
    }
  });
}

template <typename Block>
SHARDLINE_HOST_DEVICE void DecideOnce(const Block& block, const DecideLaunch& launch) {
  block.Each([&](int thread) {
    if (thread != 0) return;
    // An aborted collective ends with garbage in its result, and the stream goes on.
    const bool failed = block.Peek(launch.failed) != 0;
    DecideStep(failed ? std::numeric_limits<double>::infinity() : *launch.squares, launch.rules,
               *launch.state);
  });
}

// The master weights at `i` as a RefreshJob would leave them, or the weights if they have no
// master.
template <typename T, typename Count>
SHARDLINE_HOST_DEVICE Quad LoadMaster(const T* weight, const float* master, int64_t i, Count n) {
  Quad value = Load(weight + i, n);
  if constexpr (!std::is_same_v<T, float>) {
    if (master == nullptr) return value;
    const Quad kept = Load(master + i, n);
    for (int k = 0; k < kQuad; ++k) {
      value[k] = CurrentMaster(kept[k], Widen(Narrow<T>(kept[k])), value[k]);
    }
  }
  return value;
}

template <typename Block>
SHARDLINE_HOST_DEVICE void RefreshTile(const Block& block, const RefreshLaunch& launch) {
  const Tile tile = FindTile(launch.table, block.index());
  const RefreshJob job = launch.table.jobs[tile.job];
  WithPointer(job.weight, [&](auto* weight) {
    block.Each([&](int thread) {
      ForEachQuad<1>(
          tile, thread, IsAligned(weight) && IsAligned(job.master),
          [&](int64_t i, auto n) { return LoadMaster(weight, job.master, i, n); },
          [&](const Quad& value, int64_t i, auto n) { Store(value, job.master + i, n); });
    });
  });
}

// A thread for each job, which spares the tiles the powers in double precision.
template <typename Block>
SHARDLINE_HOST_DEVICE void PrepareUpdate(const Block& block, const UpdateLaunch& launch) {
  static_assert(JobTable<UpdateJob>::kCapacity <= kBlockThreads);
  block.Each([&](int thread) {
    if (thread >= launch.table.size || launch.state->skipped != 0) return;
    const UpdateJob& job = launch.table.jobs[thread];
    if (job.counts_steps()) ++*job.steps;
    launch.coefficients[thread] =
        MakeCoefficients(job.hyper, launch.state->gradient_scale, job.Step(launch.state->steps));
  });
}

struct UpdateQuads {
  Quad weight;
  Quad gradient;
  Quad first;
  Quad second;
};

// `kMoments` is 2 for Adam, 1 for Lion, and 1 or 0 for SGD.
template <int kMoments, typename T>
SHARDLINE_HOST_DEVICE void UpdateThread(const UpdateJob& job, T* weight, const Coefficients& c,
                                        const Tile& tile, int thread) {
  const auto* gradients = static_cast<const float*>(job.gradient.data);
  auto* first = static_cast<float*>(job.first_moment.data);
  auto* second = static_cast<float*>(job.second_moment.data);
  const auto read = [&](int64_t i, auto n) {
    UpdateQuads q = {};
    q.gradient = Load(gradients + i, n);
    if constexpr (kMoments >= 1) q.first = Load(first + i, n);
    if constexpr (kMoments == 2) q.second = Load(second + i, n);
    q.weight = LoadMaster(weight, job.master, i, n);
    return q;
  };
  const auto write = [&](UpdateQuads q, int64_t i, auto n) {
    for (int k = 0; k < kQuad; ++k) {
      const float gradient = TrueGradient(c, q.weight[k], q.gradient[k]);
      if constexpr (kMoments == 2) {
        q.weight[k] = AdamRule(c, q.weight[k], gradient, q.first[k], q.second[k]);
      } else if constexpr (kMoments == 1) {
        q.weight[k] = MomentumRule(c, q.weight[k], gradient, q.first[k]);
      } else {
        q.weight[k] = SgdRule(c, q.weight[k], gradient);
      }
    }
    if constexpr (kMoments >= 1) Store(q.first, first + i, n);
    if constexpr (kMoments == 2) Store(q.second, second + i, n);
    if (!std::is_same_v<T, float> && job.master != nullptr) Store(q.weight, job.master + i, n);
    Store(q.weight, weight + i, n);
  };
  const bool aligned = IsAligned(weight) && IsAligned(gradients) && IsAligned(job.master) &&
                       IsAligned(first) && IsAligned(second);
  ForEachQuad<1>(tile, thread, aligned, read, write);
}

// Both need the coefficients that PrepareUpdate has left for the same launch.
template <typename Block>
SHARDLINE_HOST_DEVICE void UpdateTile(const Block& block, const UpdateLaunch& launch) {
  if (launch.state->skipped != 0) return;
  const Tile tile = FindTile(launch.table, block.index());
  const UpdateJob& job = launch.table.jobs[tile.job];
  const Coefficients c = launch.coefficients[tile.job];
  WithPointer(job.weight, [&](auto* weight) {
    block.Each([&](int thread) {
      if (job.hyper.is_adam()) {
        UpdateThread<2>(job, weight, c, tile, thread);
      } else if (job.first_moment.data != nullptr) {
        UpdateThread<1>(job, weight, c, tile, thread);
      } else {
        UpdateThread<0>(job, weight, c, tile, thread);
      }
    });
  });
}

template <typename Block>
SHARDLINE_HOST_DEVICE void UpdateTileByBlocks(const Block& block, const UpdateLaunch& launch) {
  if (launch.state->skipped != 0) return;
  const Tile tile = FindTile(launch.table, block.index());
  const UpdateJob& job = launch.table.jobs[tile.job];
  const Coefficients c = launch.coefficients[tile.job];
  block.Each([&](int thread) {
    ForEachTeamBlock(tile, thread, [&](int64_t i) { UpdateBlock(job, c, i); });
  });
}

}  // namespace shardline::gpu

#endif  // SHARDLINE_CORE_CUDA_CUDA_BLOCKS_H_
