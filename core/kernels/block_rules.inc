// What a team does for one block of a job that `goes_by_blocks`. It follows update_rules.inc and
// codec_rules.inc, and needs three more functions, for the types that are not coded:
//
//   LoadPlain(from, count, values)   reads `count` elements, and has zeros after them
//   StorePlain(values, to, count)    rounds to nearest, and writes only `count`
//   RoundedTo(dtype, floats)         is what such a store and load would give

// The block that has element `i`.
SHARDLINE_RULE Elements BlockAt(Elements array, int64_t i) {
  const auto block = static_cast<uint64_t>(i) / kBlockElements;
  return {static_cast<char*>(array.data) + block * BlockBytes(array.dtype), array.dtype};
}

// How many of `count` elements the block that starts at `i` has.
SHARDLINE_RULE int CountAt(int64_t count, int64_t i) {
  return static_cast<int>(count - i < kBlockElements ? count - i : kBlockElements);
}

SHARDLINE_RULE void LoadBlock(Elements from, int count, Values& values) {
  if (!IsCoded(from.dtype)) {
    LoadPlain(from, count, values);
    return;
  }
  Decode(from, values);
  if (count == kBlockElements) return;
  SHARDLINE_EACH_VECTOR(k) {
    values[k] =
        FromBits(IfThenElse(Signed(Places(k)) < SplatInt(count), BitsOf(values[k]), SplatInt(0)));
  }
}

// Rounds by `fractions`, except to fp16.
SHARDLINE_RULE void StoreDithered(Values& values, const Integers& fractions, Elements to,
                                  int count) {
  if (IsCoded(to.dtype)) {
    Encode(values, fractions, to);
    return;
  }
  if (to.dtype == DType::kBFloat16) {
    SHARDLINE_EACH_VECTOR(k) values[k] = DitheredToBFloat16(values[k], fractions[k]);
  }
  StorePlain(values, to, count);
}

// For a job of one row.
SHARDLINE_RULE void ConvertBlock(const ConvertJob& job, int64_t i) {
  const int count = CountAt(job.count, i);
  const Elements to = BlockAt(job.to, i);
  Values values;
  if (job.from.data == nullptr) {
    SHARDLINE_EACH_VECTOR(k) values[k] = Splat(0);
  } else {
    LoadBlock(BlockAt(job.from, i), count, values);
    SHARDLINE_EACH_VECTOR(k) values[k] = values[k] * Splat(job.scale);
  }
  if (IsCoded(to.dtype)) {
    const uint32_t key = MixKey(job.dither.key);
    Integers fractions;
    SHARDLINE_EACH_VECTOR(k) {
      fractions[k] = job.dither.key == 0 ? SplatInt(kHalfFraction)
                                         : TopFraction(RandomBits(key, job.dither.first + i, k));
    }
    Encode(values, fractions, to);
    return;
  }
  if (job.add) {
    Values before;
    LoadPlain(to, count, before);
    SHARDLINE_EACH_VECTOR(k) values[k] = values[k] + before[k];
  }
  StorePlain(values, to, count);
}

// Returns this member's terms of the sum of squares.
SHARDLINE_RULE Floats SumBlock(const SumJob& job, int64_t i) {
  const int count = CountAt(job.count, i);
  const Elements to = BlockAt(job.to, i);
  Values before;
  Values sum;
  SHARDLINE_EACH_VECTOR(k) before[k] = Splat(0);
  if (job.add) LoadPlain(to, count, before);
  SHARDLINE_EACH_VECTOR(k) sum[k] = job.in_order ? before[k] : Splat(0);
  for (int row = 0; row < job.rows; ++row) {
    Values next;
    LoadBlock(BlockAt(job.first_row + row * job.row_stride, i), count, next);
    SHARDLINE_EACH_VECTOR(k) sum[k] = sum[k] + next[k];
  }
  Floats squares = Splat(0);
  SHARDLINE_EACH_VECTOR(k) {
    if (!job.in_order) sum[k] = MulAdd(sum[k], Splat(job.scale), before[k]);
    sum[k] = RoundedTo(to.dtype, sum[k]);
    squares = MulAdd(sum[k], sum[k], squares);
  }
  StorePlain(sum, to, count);
  return squares;
}

// The new weight comes from the new moments before they are rounded. The three arrays take their
// fractions from one random word for each element, each in a way of its own.
SHARDLINE_RULE void UpdateBlock(const UpdateJob& job, const Coefficients& c, int64_t i) {
  const int count = CountAt(job.count, i);
  Values weight;
  Values gradient;
  LoadPlain(BlockAt(job.weight, i), count, weight);
  LoadPlain(BlockAt(job.gradient, i), count, gradient);
  if (job.master != nullptr) {
    Values kept;
    LoadPlain({job.master + i}, count, kept);
    SHARDLINE_EACH_VECTOR(k) {
      weight[k] = CurrentMaster(kept[k], RoundedTo(job.weight.dtype, kept[k]), weight[k]);
    }
  }
  Words random[kVectors];
  SHARDLINE_EACH_VECTOR(k) {
    gradient[k] = TrueGradient(c, weight[k], gradient[k]);
    random[k] = RandomBits(c.dither_key, job.first + i, k);
  }

  Integers fractions;
  if (job.first_moment.data == nullptr) {
    SHARDLINE_EACH_VECTOR(k) weight[k] = SgdRule(c, weight[k], gradient[k]);
  } else {
    Values first;
    LoadBlock(BlockAt(job.first_moment, i), count, first);
    if (job.hyper.is_adam()) {
      Values second;
      LoadBlock(BlockAt(job.second_moment, i), count, second);
      SHARDLINE_EACH_VECTOR(k) {
        weight[k] = AdamRule(c, weight[k], gradient[k], first[k], second[k]);
        fractions[k] = TopFraction(random[k]);
      }
      StoreDithered(second, fractions, BlockAt(job.second_moment, i), count);
    } else {
      SHARDLINE_EACH_VECTOR(k) weight[k] = MomentumRule(c, weight[k], gradient[k], first[k]);
    }
    SHARDLINE_EACH_VECTOR(k) fractions[k] = Signed(random[k]) & SplatInt(kFractionMask);
    StoreDithered(first, fractions, BlockAt(job.first_moment, i), count);
  }

  if (job.master != nullptr) StorePlain(weight, {job.master + i}, count);
  if (job.dithers_weight()) {
    SHARDLINE_EACH_VECTOR(k) {
      weight[k] = DitheredToBFloat16(weight[k], TopFraction(random[k] * SplatWord(0x9E3779B1)));
    }
  }
  StorePlain(weight, BlockAt(job.weight, i), count);
}
