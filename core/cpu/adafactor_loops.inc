// VectorOps::adafactor, for the instruction set of vector_ops.cc, which includes it.

template <typename T>
HWY_INLINE Floats LoadFloats(const T* from, int64_t count) {
  return Load(from, count);
}

HWY_INLINE void StoreFloats(Floats value, float* to, int64_t count) { Store(value, to, count); }

template <typename T>
HWY_INLINE Floats RoundedAs(const T* /*like*/, Floats value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return Widen(RoundTo<T>(value));
  }
}

#define SHARDLINE_RULE HWY_INLINE
#define SHARDLINE_TERM SHARDLINE_LOOP_BODY
#include "core/kernels/adafactor_rules.inc"
#undef SHARDLINE_TERM
#undef SHARDLINE_RULE

// Goes along the rows, and so adds each column's squares in the order of its rows.
void SumStripColumns(const AdafactorJob& job, int64_t own_strip, Interval wanted) {
  float* sums = job.strip_sums() + own_strip * job.width;
  std::fill(sums + wanted.begin, sums + wanted.end, 0.0F);
  const Interval rows = job.RowsOf(job.own_strips().begin + own_strip);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Interval own = job.ColumnsOf(row);
    const int64_t at = row * job.width - job.own.begin;
    ForEachVector(std::max(own.begin, wanted.begin), std::min(own.end, wanted.end),
                  [&](int64_t i, int64_t n) SHARDLINE_LOOP_BODY {
                    const Floats value = ScaledGradient(job, at + i, n);
                    Store(MulAdd(value, value, Load(sums + i, n)), sums + i, n);
                  });
  }
}

void Adafactor(const AdafactorPiece& piece) {
  const AdafactorJob job = *piece.job;  // No store can change a copy.
  const AdafactorStage stage = piece.stage;
  const Interval units = piece.units;
  if (stage == AdafactorStage::kStrips) {
    for (int64_t strip = units.begin / job.width; strip * job.width < units.end; ++strip) {
      const int64_t first = strip * job.width;
      SumStripColumns(
          job, strip,
          {std::max<int64_t>(units.begin - first, 0), std::min(units.end - first, job.width)});
    }
    return;
  }
  if (!RunsAlongMemory(stage)) {
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      stage == AdafactorStage::kColumns ? SumStrips(job, unit) : AdvanceFactor(job, unit);
    }
    return;
  }
  // Short runs are summed in fp32, and their sums in fp64.
  const auto add_up = [](int64_t count, auto term) SHARDLINE_LOOP_BODY {
    constexpr int64_t kRun = 64 * kLanes;
    double total = 0;
    for (int64_t begin = 0; begin < count; begin += kRun) {
      Floats sum = Splat(0);
      ForEachVector(begin, std::min(count, begin + kRun),
                    [&](int64_t i, int64_t n) SHARDLINE_LOOP_BODY { sum = sum + term(i, n); });
      total += hn::ReduceSum(kFloats, sum);
    }
    return total;
  };
  WithPointer(job.weight, [&](auto* weights) HWY_ATTR {
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      KeepSum(job, stage, unit, AlongMemory(job, stage, unit, weights, add_up));
    }
  });
}
