#ifndef SHARDLINE_CORE_CUDA_CUDA_TEAMS_H_
#define SHARDLINE_CORE_CUDA_CUDA_TEAMS_H_

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/cuda/cuda_quads.h"
#include "core/kernels/coefficients.h"
#include "core/kernels/host_device.h"
#include "core/kernels/jobs.h"

// The rules of core/kernels for the GPU's threads, where a vector is one number.
//
// Eight neighbouring threads are the team for a block of 64 elements, and take its quads in turn.
// The host's build runs threads one after the other, so there one thread is a whole team.

namespace shardline::gpu {

using Floats = float;
using Ints = int32_t;
using Words = uint32_t;

#ifdef __CUDA_ARCH__
constexpr int kTeam = 8;
SHARDLINE_HOST_DEVICE int Member() { return static_cast<int>(threadIdx.x % kTeam); }

// The teams of a warp may be in different branches, so each names only its own threads.
SHARDLINE_HOST_DEVICE Ints LargestInTeam(Ints value) {
  const uint32_t team = ((1U << kTeam) - 1) << (threadIdx.x % 32 / kTeam * kTeam);
  for (int distance = kTeam / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(team, value, distance));
  }
  return value;
}

SHARDLINE_HOST_DEVICE Ints NearestInt(Floats value) { return __float2int_rn(value); }
#else
constexpr int kTeam = 1;
SHARDLINE_HOST_DEVICE int Member() { return 0; }
SHARDLINE_HOST_DEVICE Ints LargestInTeam(Ints value) { return value; }
SHARDLINE_HOST_DEVICE Ints NearestInt(Floats value) { return static_cast<Ints>(lrintf(value)); }
#endif

constexpr int kVectors = kBlockElements / kTeam;
using Values = Floats[kVectors];
using Integers = Ints[kVectors];

template <typename To, typename From>
SHARDLINE_HOST_DEVICE To Reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

SHARDLINE_HOST_DEVICE Floats Splat(float value) { return value; }
SHARDLINE_HOST_DEVICE Ints SplatInt(int32_t value) { return value; }
SHARDLINE_HOST_DEVICE Words SplatWord(uint32_t value) { return value; }
SHARDLINE_HOST_DEVICE Floats MulAdd(Floats a, Floats b, Floats c) { return fmaf(a, b, c); }
SHARDLINE_HOST_DEVICE Floats NegMulAdd(Floats a, Floats b, Floats c) { return fmaf(-a, b, c); }
SHARDLINE_HOST_DEVICE Floats Sqrt(Floats value) { return sqrtf(value); }
SHARDLINE_HOST_DEVICE Ints BitsOf(Floats value) { return Reinterpret<Ints>(value); }
SHARDLINE_HOST_DEVICE Floats FromBits(Ints bits) { return Reinterpret<Floats>(bits); }
SHARDLINE_HOST_DEVICE Ints Signed(Words bits) { return static_cast<Ints>(bits); }
SHARDLINE_HOST_DEVICE Floats ToFloats(Ints value) { return static_cast<Floats>(value); }
SHARDLINE_HOST_DEVICE Ints Min(Ints a, Ints b) { return a < b ? a : b; }
SHARDLINE_HOST_DEVICE Ints Max(Ints a, Ints b) { return a < b ? b : a; }
SHARDLINE_HOST_DEVICE int32_t First(Ints value) { return value; }

template <typename T>
SHARDLINE_HOST_DEVICE T IfThenElse(bool is, T yes, T no) {
  return is ? yes : no;
}

template <int kBits>
SHARDLINE_HOST_DEVICE Ints ShiftLeft(Ints value) {
  return Signed(static_cast<Words>(value) << kBits);
}

template <int kBits, typename T>
SHARDLINE_HOST_DEVICE T ShiftRight(T value) {
  return value >> kBits;
}

SHARDLINE_HOST_DEVICE int PlaceOf(int k) {
  return (k / kQuad * kTeam + Member()) * kQuad + k % kQuad;
}
SHARDLINE_HOST_DEVICE Words Places(int k) { return PlaceOf(k); }

template <int kCount>
SHARDLINE_HOST_DEVICE void LoadBytes(const uint8_t* from, Integers& codes) {
  for (int k = 0; k < kCount; k += kQuad) {
    const auto quad = *reinterpret_cast<const Packed<uint8_t>*>(from + PlaceOf(k));
    for (int j = 0; j < kQuad; ++j) codes[k + j] = quad.elements[j];
  }
}

template <int kCount>
SHARDLINE_HOST_DEVICE void StoreBytes(const Integers& codes, uint8_t* to) {
  for (int k = 0; k < kCount; k += kQuad) {
    Packed<uint8_t> quad;
    for (int j = 0; j < kQuad; ++j) quad.elements[j] = static_cast<uint8_t>(codes[k + j]);
    *reinterpret_cast<Packed<uint8_t>*>(to + PlaceOf(k)) = quad;
  }
}

SHARDLINE_HOST_DEVICE int32_t LoadScale(const uint8_t* from) {
  return *reinterpret_cast<const int32_t*>(from);
}

// A new scale depends on LargestInTeam, so all members have read the old one by then.
SHARDLINE_HOST_DEVICE void StoreScale(Ints scale, uint8_t* to) {
  if (Member() == 0) *reinterpret_cast<int32_t*>(to) = scale;
}

SHARDLINE_HOST_DEVICE void LoadPlain(Elements from, int count, Values& values) {
  WithPointer(from, [&](auto* data) {
    const bool whole = count == kBlockElements && IsAligned(data);
    for (int k = 0; k < kVectors; k += kQuad) {
      const int at = PlaceOf(k);
      const Quad quad = whole ? Load(data + at, WholeQuad()) : Load(data + at, count - at);
      for (int j = 0; j < kQuad; ++j) values[k + j] = quad[j];
    }
  });
}

SHARDLINE_HOST_DEVICE void StorePlain(const Values& values, Elements to, int count) {
  WithPointer(to, [&](auto* data) {
    const bool whole = count == kBlockElements && IsAligned(data);
    for (int k = 0; k < kVectors; k += kQuad) {
      const int at = PlaceOf(k);
      const Quad quad = {values[k], values[k + 1], values[k + 2], values[k + 3]};
      whole ? Store(quad, data + at, WholeQuad()) : Store(quad, data + at, count - at);
    }
  });
}

SHARDLINE_HOST_DEVICE Floats RoundedTo(DType dtype, Floats value) {
  if (dtype == DType::kFloat32) return value;
  if (dtype == DType::kFloat16) return Widen(Narrow<__half>(value));
  return Widen(Narrow<__nv_bfloat16>(value));
}

#define SHARDLINE_RULE SHARDLINE_HOST_DEVICE
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name.
#define SHARDLINE_EACH_VECTOR(k) for (int k = 0; k < kVectors; ++k)
#include "core/kernels/codec_rules.inc"
#include "core/kernels/update_rules.inc"
// It builds on both.
#include "core/kernels/block_rules.inc"
#undef SHARDLINE_EACH_VECTOR
#undef SHARDLINE_RULE

}  // namespace shardline::gpu

#endif  // SHARDLINE_CORE_CUDA_CUDA_TEAMS_H_
