// The loops of the jobs that go by blocks, and what their rules need. vector_ops.cc includes them
// for each instruction set. One thread is a whole team.

using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;
constexpr hn::ScalableTag<int32_t> kInts;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::Rebind<uint8_t, decltype(kWords)> kBytes;
constexpr int kVectors = kBlockElements / kLanes;
using Values = Floats[kVectors];
using Integers = Ints[kVectors];

using hn::NearestInt;
using hn::ShiftLeft;
using hn::ShiftRight;

// Unrolled, a block stays in the registers.
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name.
#define SHARDLINE_EACH_VECTOR(k) _Pragma("GCC unroll 8") for (int k = 0; k < kVectors; ++k)

HWY_INLINE Ints SplatInt(int32_t value) { return hn::Set(kInts, value); }
HWY_INLINE Words SplatWord(uint32_t value) { return hn::Set(kWords, value); }
HWY_INLINE Ints BitsOf(Floats value) { return hn::BitCast(kInts, value); }
HWY_INLINE Floats FromBits(Ints bits) { return hn::BitCast(kFloats, bits); }
HWY_INLINE Ints Signed(Words bits) { return hn::BitCast(kInts, bits); }
HWY_INLINE Floats ToFloats(Ints value) { return hn::ConvertTo(kFloats, value); }
HWY_INLINE Ints LargestInTeam(Ints value) { return hn::MaxOfLanes(kInts, value); }
HWY_INLINE int32_t First(Ints value) { return hn::GetLane(value); }
HWY_INLINE Words Places(int k) { return hn::Iota(kWords, k * kLanes); }

template <int kCount>
HWY_INLINE void LoadBytes(const uint8_t* from, Integers& codes) {
  SHARDLINE_EACH_VECTOR(k) {
    if (k < kCount) codes[k] = hn::PromoteTo(kInts, hn::LoadU(kBytes, from + k * kLanes));
  }
}

template <int kCount>
HWY_INLINE void StoreBytes(const Integers& codes, uint8_t* to) {
  SHARDLINE_EACH_VECTOR(k) {
    if (k >= kCount) continue;
    hn::StoreU(hn::TruncateTo(kBytes, hn::BitCast(kWords, codes[k])), kBytes, to + k * kLanes);
  }
}

HWY_INLINE int32_t LoadScale(const uint8_t* from) {
  int32_t bits = 0;
  std::memcpy(&bits, from, sizeof(bits));
  return bits;
}

HWY_INLINE void StoreScale(Ints scale, uint8_t* to) {
  const int32_t bits = First(scale);
  std::memcpy(to, &bits, sizeof(bits));
}

// A short block passes through a whole one on the stack, so that there is only one kind of loop.
using WholeBlock = char[BlockBytes(DType::kFloat32)];

HWY_NOINLINE void* Padded(Elements from, int count, WholeBlock& block) {
  std::memset(block, 0, sizeof(block));
  return std::memcpy(block, from.data, count * SizeOf(from.dtype));
}

HWY_NOINLINE void Unpad(const WholeBlock& block, Elements to, int count) {
  std::memcpy(to.data, block, count * SizeOf(to.dtype));
}

HWY_INLINE void LoadPlain(Elements from, int count, Values& values) {
  alignas(float) WholeBlock block;
  if (HWY_UNLIKELY(count < kBlockElements)) from.data = Padded(from, count, block);
  WithPointer(from, [&](auto* data) SHARDLINE_LOOP_BODY {
    SHARDLINE_EACH_VECTOR(k) values[k] = Load(data + k * kLanes, kLanes);
  });
}

HWY_INLINE void StorePlain(const Values& values, Elements to, int count) {
  alignas(float) WholeBlock block;
  WithPointer({count < kBlockElements ? block : to.data, to.dtype},
              [&](auto* data) SHARDLINE_LOOP_BODY {
                SHARDLINE_EACH_VECTOR(k) Store(values[k], data + k * kLanes, kLanes);
              });
  if (HWY_UNLIKELY(count < kBlockElements)) Unpad(block, to, count);
}

HWY_INLINE Floats RoundedTo(DType dtype, Floats value) {
  if (dtype == DType::kFloat32) return value;
  if (dtype == DType::kFloat16) return Widen(RoundTo<hwy::float16_t>(value));
  return Widen(RoundTo<hwy::bfloat16_t>(value));
}

#define SHARDLINE_RULE HWY_INLINE
#include "core/kernels/codec_rules.inc"
// It builds on the codec.
#include "core/kernels/block_rules.inc"
#undef SHARDLINE_RULE

// As FetchAhead, for all of a block. A prefetch beyond an array's end does no harm.
HWY_INLINE void FetchBlockAhead(Elements array, int64_t i) {
  constexpr int64_t kAhead = 8 * kBlockElements;
  constexpr int64_t kLine = 64;
  if (array.data == nullptr) return;
  const char* block = static_cast<char*>(BlockAt(array, i + kAhead).data);
  __builtin_prefetch(block);
  __builtin_prefetch(block + kLine);
  if (array.dtype != DType::kFloat32) return;
  __builtin_prefetch(block + 2 * kLine);
  __builtin_prefetch(block + 3 * kLine);
}

// The jobs are copies, so that the compiler knows that no store changes them.

void ConvertBlocks(const ConvertJob job) {
  for (int64_t i = 0; i < job.count; i += kBlockElements) ConvertBlock(job, i);
}

double SumBlocks(const SumJob job) {
  const hn::ScalableTag<double> doubles;
  auto total = hn::Zero(doubles);
  for (int64_t i = 0; i < job.count; i += kBlockElements) {
    const Floats squares = SumBlock(job, i);
    total += hn::PromoteLowerTo(doubles, squares) + hn::PromoteUpperTo(doubles, squares);
  }
  return hn::ReduceSum(doubles, total);
}

void UpdateBlocks(const UpdateJob job, const Coefficients c) {
  for (int64_t i = 0; i < job.count; i += kBlockElements) {
    FetchBlockAhead(job.gradient, i);
    FetchBlockAhead(job.weight, i);
    FetchBlockAhead({job.master}, i);
    FetchBlockAhead(job.first_moment, i);
    FetchBlockAhead(job.second_moment, i);
    UpdateBlock(job, c, i);
  }
}

#undef SHARDLINE_EACH_VECTOR
