// The loops of CombineJob. vector_ops.cc includes them for each instruction set.

template <typename T>
constexpr bool kIsNarrowFloat = hwy::IsSpecialFloat<T>();

template <typename T>
using CombineTag = hn::ScalableTag<std::conditional_t<kIsNarrowFloat<T>, float, T>>;

// Folds the rows with `rule`, and stores finish(result).
template <typename T, typename Rule, typename Finish>
HWY_INLINE void FoldRows(const CombineJob& job, Rule rule, Finish finish) {
  static constexpr CombineTag<T> kTag;
  static constexpr int64_t kWidth = hn::MaxLanes(kTag);
  const auto load = [](const char* row, int64_t i, int64_t n) SHARDLINE_LOOP_BODY {
    const T* from = reinterpret_cast<const T*>(row) + i;
    if constexpr (kIsNarrowFloat<T>) {
      return Load(from, n);
    } else {
      return n == kWidth ? hn::LoadU(kTag, from) : hn::LoadN(kTag, from, n);
    }
  };
  const auto body = [=, rows = job.rows, first = job.rows[0], to = reinterpret_cast<T*>(job.to)](
                        int64_t i, int64_t n) SHARDLINE_LOOP_BODY {
    auto value = load(first, i, n);
    for (const char* row : rows.subspan(1)) value = rule(value, load(row, i, n));
    if constexpr (kIsNarrowFloat<T>) {
      Store(finish(value), to + i, n);
    } else if (n == kWidth) {
      hn::StoreU(finish(value), kTag, to + i);
    } else {
      hn::StoreN(finish(value), kTag, to + i, n);
    }
  };
  ForEachVector<kWidth>(0, job.bytes / static_cast<int64_t>(sizeof(T)), body);
}

template <typename T, typename Rule>
HWY_INLINE void FoldRows(const CombineJob& job, Rule rule) {
  FoldRows<T>(job, rule, [](auto value) SHARDLINE_LOOP_BODY { return value; });
}

// The processor's minimum and maximum would drop a NaN in one of the two places.
template <typename V>
HWY_INLINE V KeepNan(V a, V b, V result) {
  if constexpr (hwy::IsFloat<hn::TFromV<V>>()) {
    return hn::IfThenElse(hn::IsEitherNaN(a, b), a + b, result);
  } else {
    return result;
  }
}

template <typename T>
void CombineAs(const CombineJob& job) {
  using V = hn::Vec<CombineTag<T>>;
  const auto add = [](V a, V b) SHARDLINE_LOOP_BODY { return hn::Add(a, b); };
  if (job.op == ReduceOp::kProduct) {
    FoldRows<T>(job, [](V a, V b) SHARDLINE_LOOP_BODY { return hn::Mul(a, b); });
  } else if (job.op == ReduceOp::kMin) {
    FoldRows<T>(job, [](V a, V b) SHARDLINE_LOOP_BODY { return KeepNan(a, b, hn::Min(a, b)); });
  } else if (job.op == ReduceOp::kMax) {
    FoldRows<T>(job, [](V a, V b) SHARDLINE_LOOP_BODY { return KeepNan(a, b, hn::Max(a, b)); });
  } else if (job.op == ReduceOp::kSum) {
    FoldRows<T>(job, add);
  } else if constexpr (std::is_integral_v<T>) {
    FoldRows<T>(job, add);
    using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
    for (T& sum : std::span(reinterpret_cast<T*>(job.to), job.bytes / sizeof(T))) {
      sum = static_cast<T>(sum / static_cast<Wide>(job.divisor));
    }
  } else {
    const V divisor = hn::Set(CombineTag<T>(), static_cast<hn::TFromV<V>>(job.divisor));
    FoldRows<T>(job, add, [=](V sum) SHARDLINE_LOOP_BODY { return hn::Div(sum, divisor); });
  }
}

void CombineBits(const CombineJob& job) {
  using V = hn::Vec<CombineTag<uint8_t>>;
  if (job.op == ReduceOp::kXor) {
    FoldRows<uint8_t>(job, [](V a, V b) SHARDLINE_LOOP_BODY { return hn::Xor(a, b); });
  } else if (job.op == ReduceOp::kOr || job.op == ReduceOp::kSum || job.op == ReduceOp::kMax) {
    FoldRows<uint8_t>(job, [](V a, V b) SHARDLINE_LOOP_BODY { return hn::Or(a, b); });
  } else {
    FoldRows<uint8_t>(job, [](V a, V b) SHARDLINE_LOOP_BODY { return hn::And(a, b); });
  }
}

void Combine(const CombineJob& job) {
  switch (job.op >= ReduceOp::kAnd ? Scalar::kBool : job.scalar) {
    case Scalar::kBool:
      return CombineBits(job);
    case Scalar::kInt8:
      return CombineAs<int8_t>(job);
    case Scalar::kUint8:
      return CombineAs<uint8_t>(job);
    case Scalar::kInt16:
      return CombineAs<int16_t>(job);
    case Scalar::kUint16:
      return CombineAs<uint16_t>(job);
    case Scalar::kInt32:
      return CombineAs<int32_t>(job);
    case Scalar::kUint32:
      return CombineAs<uint32_t>(job);
    case Scalar::kInt64:
      return CombineAs<int64_t>(job);
    case Scalar::kUint64:
      return CombineAs<uint64_t>(job);
    case Scalar::kFloat16:
      return CombineAs<hwy::float16_t>(job);
    case Scalar::kBFloat16:
      return CombineAs<hwy::bfloat16_t>(job);
    case Scalar::kUntyped:
    case Scalar::kFloat32:
      return CombineAs<float>(job);
    case Scalar::kFloat64:
      return CombineAs<double>(job);
  }
}
