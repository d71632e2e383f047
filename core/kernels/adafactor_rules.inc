// Adafactor's arithmetic on elements, for the CPU's vectors and the GPU's threads alike.
//
// Beyond what update_rules.inc needs, the including namespace defines:
//
//   SHARDLINE_TERM               the attributes of a lambda that works on Floats
//   LoadFloats(from, count)      `count` elements as Floats, with zeros after them
//   StoreFloats(value, to, count)
//   RoundedAs(pointer, value)    `value` in the precision of the pointer's elements
//
// `add_up(count, term)` returns the sum of term(index, elements) over the caller's share of `count`
// elements.

// Of `count` elements from the shard's element `at` on.
SHARDLINE_RULE Floats ScaledGradient(const AdafactorJob& job, int64_t at, int64_t count) {
  return LoadFloats(job.gradient + at, count) * Splat(job.rule.gradient_scale);
}

template <typename Weight>
SHARDLINE_RULE Floats WeightAt(const AdafactorJob& job, const Weight* weights, int64_t at,
                               int64_t count) {
  const Floats weight = LoadFloats(weights + at, count);
  if (job.master == nullptr) return weight;
  const Floats master = LoadFloats(job.master + at, count);
  return CurrentMaster(master, RoundedAs(weights, master), weight);
}

// Does the caller's share of a unit that runs along memory, and returns that share of its sum.
template <typename Weight, typename AddUp>
SHARDLINE_RULE double AlongMemory(const AdafactorJob& job, AdafactorStage stage, int64_t unit,
                                  const Weight* weights, AddUp add_up) {
  using enum AdafactorStage;
  if (stage == kMeans || stage == kWeightTotal || stage == kUpdateTotal) {
    const float* terms = stage == kMeans ? job.row_factors + unit * job.height : job.row_totals();
    return add_up(job.WorkOf(stage).terms,
                  [&](int64_t i, int64_t n) SHARDLINE_TERM { return LoadFloats(terms + i, n); });
  }
  const int64_t row = job.own_rows().begin + unit;
  const Interval columns = job.ColumnsOf(row);
  const int64_t at = row * job.width + columns.begin - job.own.begin;
  const auto squares_of = [&](auto value_at) SHARDLINE_TERM {
    return add_up(columns.size(), [&](int64_t i, int64_t n) SHARDLINE_TERM {
      const Floats value = value_at(i, n);
      return value * value;
    });
  };
  const auto gradient = [&](int64_t i, int64_t n)
                            SHARDLINE_TERM { return ScaledGradient(job, at + i, n); };
  const auto weight = [&](int64_t i, int64_t n)
                          SHARDLINE_TERM { return WeightAt(job, weights, at + i, n); };
  if (stage == kRows) return squares_of(gradient);
  if (stage == kWeights) return squares_of(weight);

  const float row_gain = RowGain(job, row);
  const float* column_gains = job.column_sums() + row / job.height * job.width + columns.begin;
  const auto update = [&](int64_t i, int64_t n) SHARDLINE_TERM {
    const Floats gain = LoadFloats(column_gains + i, n) * Splat(row_gain);
    const Floats most = Splat(job.rule.most_gain);
    return gradient(i, n) * IfThenElse(gain < most, gain, most);
  };
  if (stage == kUpdates) return squares_of(update);

  const AdafactorStride stride = StrideOf(job);
  return add_up(columns.size(), [&](int64_t i, int64_t n) SHARDLINE_TERM {
    const Floats shrunk = weight(i, n) * Splat(stride.shrink);
    StoreFloats(NegMulAdd(Splat(stride.rate), update(i, n), shrunk), job.gradient + at + i, n);
    return Splat(0);
  });
}
