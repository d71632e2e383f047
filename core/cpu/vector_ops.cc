#include "core/cpu/vector_ops.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "core/kernels/adafactor_job.h"
#include "core/kernels/coefficients.h"

// Highway includes this file again for each instruction set: the baseline and, on x86, AVX2 and
// AVX-512.
#define HWY_DISABLED_TARGETS (~(HWY_SSE2 | HWY_AVX2 | HWY_AVX3 | HWY_NEON_WITHOUT_AES | HWY_EMU128))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/vector_ops.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace shardline::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::Vec<hn::ScalableTag<float>>;
constexpr hn::ScalableTag<float> kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloats, value); }

#define SHARDLINE_RULE HWY_INLINE
#include "core/kernels/update_rules.inc"
#undef SHARDLINE_RULE

template <typename Narrow>
HWY_INLINE Floats Widen(Narrow narrow) {
  const Floats wide = hn::PromoteTo(kFloats, narrow);
  if constexpr (HWY_TARGET <= HWY_AVX2 || !std::is_same_v<hn::TFromV<Narrow>, hwy::float16_t>) {
    return wide;
  } else {
    // Without F16C, Highway turns infinity and NaN into finite numbers of 65536 and more.
    return hn::IfThenElse(hn::Abs(wide) >= Splat(65536), hn::Or(wide, hn::Inf(kFloats)), wide);
  }
}

// Loads `count` elements as fp32, and zeros after them.
template <typename T>
HWY_INLINE Floats Load(const T* from, int64_t count) {
  const hn::Rebind<T, decltype(kFloats)> tag;
  const auto value = count == kLanes ? hn::LoadU(tag, from) : hn::LoadN(tag, from, count);
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return Widen(value);
  }
}

template <typename T>
HWY_INLINE auto RoundTo(Floats value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return hn::DemoteTo(hn::Rebind<T, decltype(kFloats)>(), value);
  }
}

template <typename T>
HWY_INLINE void Store(Floats value, T* to, int64_t count) {
  const hn::Rebind<T, decltype(kFloats)> tag;
  if (count == kLanes) {
    hn::StoreU(RoundTo<T>(value), tag, to);
  } else {
    hn::StoreN(RoundTo<T>(value), tag, to, count);
  }
}

// Calls body(index, count) for each vector. `count` is a constant in all but the last call.
template <int64_t kWidth = kLanes, typename Body>
HWY_INLINE void ForEachVector(int64_t begin, int64_t end, Body body) {
  for (; begin + kWidth <= end; begin += kWidth) body(begin, kWidth);
  if (begin < end) body(begin, end - begin);
}

template <typename Body>
HWY_INLINE auto WithPointer(Elements elements, Body body) {
  if (elements.dtype == DType::kFloat32) return body(static_cast<float*>(elements.data));
  if (elements.dtype == DType::kFloat16) return body(static_cast<hwy::float16_t*>(elements.data));
  return body(static_cast<hwy::bfloat16_t*>(elements.data));
}

#define SHARDLINE_LOOP_BODY HWY_ATTR __attribute__((always_inline))

#include "core/cpu/block_loops.inc"

template <typename From, typename To>
void ConvertAs(const From* from, To* to, const ConvertJob& job) {
  const Floats scale = Splat(job.scale);
  const bool add = job.add;
  ForEachVector(0, job.count, [=](int64_t i, int64_t n) SHARDLINE_LOOP_BODY {
    const Floats value = Load(from + i, n) * scale;
    Store(add ? Load(to + i, n) + value : value, to + i, n);
  });
}

void Convert(const ConvertJob& job) {
  const int64_t bytes = BytesOf(job.to.dtype, job.count);
  if (job.from.data == nullptr) {
    if (!job.add) std::memset(job.to.data, 0, bytes);
  } else if (job.from.dtype == job.to.dtype && job.scale == 1 && !job.add) {
    std::memcpy(job.to.data, job.from.data, bytes);
  } else if (job.goes_by_blocks()) {
    ConvertBlocks(job);
  } else {
    WithPointer(job.from, [&](auto* from) HWY_ATTR {
      WithPointer(job.to, [&](auto* to) HWY_ATTR { ConvertAs(from, to, job); });
    });
  }
}

template <typename T>
double SumAs(const T* first_row, const SumJob job) {
  const hn::ScalableTag<double> doubles;
  const Floats scale = Splat(job.scale);
  auto* to = static_cast<float*>(job.to.data);
  auto total = hn::Zero(doubles);
  for (int64_t block = 0; block < job.count; block += kBlockElements) {
    Floats squares = hn::Zero(kFloats);
    const int64_t end = std::min(block + kBlockElements, job.count);
    ForEachVector(block, end, [&](int64_t i, int64_t n) SHARDLINE_LOOP_BODY {
      Floats sum = Load(first_row + i, n);
      if (job.in_order) sum += job.add ? Load(to + i, n) : hn::Zero(kFloats);
      for (int row = 1; row < job.rows; ++row) sum += Load(first_row + row * job.row_stride + i, n);
      sum *= scale;
      if (job.add && !job.in_order) sum += Load(to + i, n);
      Store(sum, to + i, n);
      squares = hn::MulAdd(sum, sum, squares);
    });
    total += hn::PromoteLowerTo(doubles, squares) + hn::PromoteUpperTo(doubles, squares);
  }
  return hn::ReduceSum(doubles, total);
}

double Sum(const SumJob& job) {
  if (job.goes_by_blocks()) return SumBlocks(job);
  return WithPointer(job.first_row, [&](auto* row) HWY_ATTR { return SumAs(row, job); });
}

// The fp32 value of a weight, by the rule of RefreshJob.
template <typename T>
HWY_INLINE Floats LoadMaster(const T* weight, const float* master, int64_t i, int64_t count) {
  const Floats written = Load(weight + i, count);
  if constexpr (std::is_same_v<T, float>) {
    return written;
  } else {
    if (master == nullptr) return written;
    const Floats kept = Load(master + i, count);
    return CurrentMaster(kept, Widen(RoundTo<T>(kept)), written);
  }
}

void Refresh(const RefreshJob& job) {
  WithPointer(job.weight, [&](auto* weight) HWY_ATTR {
    ForEachVector(0, job.count, [&](int64_t i, int64_t n) SHARDLINE_LOOP_BODY {
      Store(LoadMaster(weight, job.master, i, n), job.master + i, n);
    });
  });
}

// An update follows up to five arrays, and the processor's own prefetching stops at every page.
template <typename T>
HWY_INLINE void FetchAhead(const T* array, int64_t i, int64_t size) {
  constexpr int64_t kAhead = 512;
  if (array != nullptr && i + kAhead < size) __builtin_prefetch(array + i + kAhead);
}

// Replaces each weight by rule(weight, gradient, index, count).
template <typename T, typename Rule>
HWY_INLINE void Apply(const UpdateJob& job, T* weight, const Coefficients c, Rule rule) {
  const auto* gradient = static_cast<const float*>(job.gradient.data);
  float* master = job.master;
  const int64_t size = job.count;
  ForEachVector(0, size, [=](int64_t i, int64_t n) SHARDLINE_LOOP_BODY {
    FetchAhead(weight, i, size);
    FetchAhead(master, i, size);
    FetchAhead(gradient, i, size);
    const Floats before = LoadMaster(weight, master, i, n);
    const Floats after = rule(before, TrueGradient(c, before, Load(gradient + i, n)), i, n);
    if (!std::is_same_v<T, float> && master != nullptr) Store(after, master + i, n);
    Store(after, weight + i, n);
  });
}

template <typename T>
void UpdateAs(const UpdateJob& job, T* weights, const Coefficients c) {
  auto* first = static_cast<float*>(job.first_moment.data);
  auto* second = static_cast<float*>(job.second_moment.data);
  const int64_t size = job.count;
  const auto adam = [=](Floats weight, Floats gradient, int64_t i, int64_t n) SHARDLINE_LOOP_BODY {
    FetchAhead(first, i, size);
    FetchAhead(second, i, size);
    Floats mean = Load(first + i, n);
    Floats square = Load(second + i, n);
    weight = AdamRule(c, weight, gradient, mean, square);
    Store(mean, first + i, n);
    Store(square, second + i, n);
    return weight;
  };
  const auto sgd = [=](Floats weight, Floats gradient, int64_t i, int64_t n) SHARDLINE_LOOP_BODY {
    if (first == nullptr) return SgdRule(c, weight, gradient);
    FetchAhead(first, i, size);
    Floats velocity = Load(first + i, n);
    weight = MomentumRule(c, weight, gradient, velocity);
    Store(velocity, first + i, n);
    return weight;
  };
  job.hyper.is_adam() ? Apply(job, weights, c, adam) : Apply(job, weights, c, sgd);
}

void Update(const UpdateJob& job, float gradient_scale, int64_t step) {
  const Coefficients c = MakeCoefficients(job.hyper, gradient_scale, step);
  if (job.goes_by_blocks()) {
    UpdateBlocks(job, c);
  } else {
    WithPointer(job.weight, [&](auto* weights) HWY_ATTR { UpdateAs(job, weights, c); });
  }
}

#include "core/cpu/adafactor_loops.inc"
#include "core/cpu/combine_loops.inc"
#undef SHARDLINE_LOOP_BODY

VectorOps Table() {
  return {hwy::TargetName(HWY_TARGET), Convert, Sum, Refresh, Update, Combine, Adafactor};
}

}  // namespace
}  // namespace shardline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardline {

// Highway's own dispatch is in a library that is packaged as a shared object only.
std::vector<VectorOps> SupportedVectorOps() {
  std::vector<VectorOps> variants;
#if HWY_TARGETS & HWY_AVX3
  if (__builtin_cpu_supports("x86-64-v4")) variants.push_back(N_AVX3::Table());
#endif
#if HWY_TARGETS & HWY_AVX2
  if (__builtin_cpu_supports("x86-64-v3")) variants.push_back(N_AVX2::Table());
#endif
  variants.push_back(HWY_STATIC_DISPATCH(Table)());
  return variants;
}

}  // namespace shardline
#endif
