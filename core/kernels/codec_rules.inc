// The codec: how a block of 64 values becomes codes and a scale, for the CPU's vectors and the
// GPU's threads alike. The scale is an fp32 number, and bytes of zero decode to zeros.
//
// The linear types, kInt8 and kInt4, have codes in two's complement, and a value is its code times
// the scale. The largest magnitude gets the code 127 or 7. In kInt4, byte j has element j in its
// low half and element j + 32 in its high half.
//
// The logarithmic types round to a *point*: an fp32 number that has only three bits of mantissa,
// so that there are eight points in each octave. The scale is the first point at or above the
// largest magnitude, and has the code 127 in kSignedLog8, whose top bit is the sign, or 255 in
// kLog8. Each lower code is the next lower point, and 0 is zero. That spans 16 or 32 octaves.
// Anything smaller becomes zero in kSignedLog8, but the lowest point in kLog8, since Adam divides
// by that. All blocks have the same points, so encoding a decoded block loses nothing.
//
// A block that has an infinity or a NaN is *special*, and has the sign bit of its scale set. It is
// scaled by its finite values, and gives up the top codes. In a linear type the largest magnitude
// is then infinite, and -128 or -8 is NaN. In a logarithmic one the largest is NaN, and the next is
// infinite.
//
// As in update_rules.inc, the including namespace defines the types and functions. A *team* works
// on one block: one thread of the CPU, or a few of the GPU. Each member has kVectors vectors of it,
// the second half of which are 32 elements further on than the first.
//
//   Ints, Words               vectors of int32_t and uint32_t, made by SplatInt and SplatWord
//   Values, Integers          a member's kVectors Floats, and as many Ints
//   BitsOf, FromBits, Signed  reinterpret the bits
//   ToFloats, NearestInt, Min, Max, ShiftLeft, ShiftRight   as in Highway
//   LargestInTeam(ints)       has the largest of all members' lanes in each lane
//   First(ints)               is the first lane
//   Places(k)                 are the places in the block of the elements of vector k
//   LoadBytes<n>, StoreBytes<n>   move the bytes at the places of the first n vectors
//   LoadScale, StoreScale     move the bits of a scale

constexpr int32_t kMagnitudeBits = 0x7FFFFFFF;
constexpr int32_t kSignBit = ~kMagnitudeBits;
constexpr int32_t kInfinityBits = 0x7F800000;
constexpr int32_t kNanBits = 0x7FC00000;
constexpr int32_t kLeastNormalBits = 0x00800000;
// A point drops this many bits of an fp32 number. A random *fraction* has as many.
constexpr int kFractionBits = 20;
constexpr int32_t kFractionMask = (1 << kFractionBits) - 1;
constexpr int32_t kHalfFraction = 1 << (kFractionBits - 1);  // Rounds to nearest.

// 32 random bits for each element of vector `k`, in the block that starts at index `first`.
SHARDLINE_RULE Words RandomBits(uint32_t mixed_key, int64_t first, int k) {
  Words bits = Places(k) + SplatWord(mixed_key + static_cast<uint32_t>(first));
  bits = (bits ^ ShiftRight<16>(bits)) * SplatWord(0x7FEB352D);
  bits = (bits ^ ShiftRight<15>(bits)) * SplatWord(0x846CA68B);
  return bits ^ ShiftRight<16>(bits);
}

SHARDLINE_RULE Ints TopFraction(Words bits) { return Signed(ShiftRight<32 - kFractionBits>(bits)); }

SHARDLINE_RULE Ints MagnitudeOf(Floats value) { return BitsOf(value) & SplatInt(kMagnitudeBits); }

// Rounds to a bf16 number, upwards with the probability that `fraction` stands for.
SHARDLINE_RULE Floats DitheredToBFloat16(Floats value, Ints fraction) {
  constexpr int32_t kLargestBits = 0x7F7F0000;
  const Ints magnitude = MagnitudeOf(value);
  const Ints rounded =
      (Min(magnitude, SplatInt(kLargestBits)) + ShiftRight<kFractionBits - 16>(fraction)) &
      SplatInt(~0xFFFF);
  return FromBits(IfThenElse(magnitude < SplatInt(kInfinityBits),
                             rounded | (BitsOf(value) & SplatInt(kSignBit)), BitsOf(value)));
}

// The bits of a block's largest finite magnitude, and whether the block is special.
struct Extent {
  Ints largest;
  bool special;
};

SHARDLINE_RULE Extent ExtentOf(const Values& values) {
  Ints largest = SplatInt(0);
  SHARDLINE_EACH_VECTOR(k) largest = Max(largest, MagnitudeOf(values[k]));
  largest = LargestInTeam(largest);
  if (First(largest) < kInfinityBits) return {largest, false};
  largest = SplatInt(0);
  SHARDLINE_EACH_VECTOR(k) {
    const Ints magnitude = MagnitudeOf(values[k]);
    largest = IfThenElse(magnitude < SplatInt(kInfinityBits), Max(largest, magnitude), largest);
  }
  return {LargestInTeam(largest), true};
}

// `code`, unless `value` is infinite or NaN.
SHARDLINE_RULE Ints SpecialCode(Floats value, Ints code, Ints infinite, int32_t nan) {
  const Ints magnitude = MagnitudeOf(value);
  return IfThenElse(magnitude < SplatInt(kInfinityBits), code,
                    IfThenElse(magnitude == SplatInt(kInfinityBits), infinite, SplatInt(nan)));
}

// The encoders return the bits of the scale. kMost is the largest magnitude of a code.

template <int32_t kMost>
SHARDLINE_RULE Ints EncodeLinear(const Values& values, const Integers& fractions, Integers& codes) {
  constexpr int32_t kLargestBits = 0x7F7FFF00;  // Above it, a decoded value could overflow.
  const auto [largest, special] = ExtentOf(values);
  const Ints most = SplatInt(special ? kMost - 1 : kMost);
  const Ints scale = Max(BitsOf(FromBits(Min(largest, SplatInt(kLargestBits))) / ToFloats(most)),
                         SplatInt(kLeastNormalBits));
  const Floats inverse = Splat(1) / FromBits(scale);
  SHARDLINE_EACH_VECTOR(k) {
    const Floats offset =
        ToFloats(fractions[k] - SplatInt(kHalfFraction)) * Splat(1.0F / (1 << kFractionBits));
    const Ints code = NearestInt(MulAdd(values[k], inverse, offset));
    codes[k] = Max(Min(code, most), SplatInt(0) - most);
  }
  if (!special) return scale;
  SHARDLINE_EACH_VECTOR(k) {
    const Ints infinite =
        IfThenElse(BitsOf(values[k]) < SplatInt(0), SplatInt(-kMost), SplatInt(kMost));
    codes[k] = SpecialCode(values[k], codes[k], infinite, -kMost - 1);
  }
  return scale | SplatInt(kSignBit);
}

template <int32_t kMost>
SHARDLINE_RULE void DecodeLinear(const Integers& codes, int32_t scale, Values& values) {
  const Floats step = FromBits(SplatInt(scale & kMagnitudeBits));
  SHARDLINE_EACH_VECTOR(k) values[k] = ToFloats(codes[k]) * step;
  if (scale >= 0) return;
  SHARDLINE_EACH_VECTOR(k) {
    Ints bits = IfThenElse(codes[k] == SplatInt(kMost), SplatInt(kInfinityBits), BitsOf(values[k]));
    bits = IfThenElse(codes[k] == SplatInt(-kMost), SplatInt(kInfinityBits | kSignBit), bits);
    values[k] = FromBits(IfThenElse(codes[k] < SplatInt(-kMost), SplatInt(kNanBits), bits));
  }
}

// Within an octave the bits of a number are linear in its value, so adding the fraction to them
// rounds without bias.
template <int32_t kMost>
SHARDLINE_RULE Ints EncodeLog(const Values& values, const Integers& fractions, Integers& codes) {
  constexpr bool kSigned = kMost < 255;
  constexpr int32_t kLargestPoint = (kInfinityBits >> kFractionBits) - 1;
  const auto [largest, special] = ExtentOf(values);
  const Ints top =
      Min(ShiftRight<kFractionBits>(largest + SplatInt(kFractionMask)), SplatInt(kLargestPoint));
  const Ints scale = ShiftLeft<kFractionBits>(top);
  const Ints base = top - SplatInt(special ? kMost - 2 : kMost);
  SHARDLINE_EACH_VECTOR(k) {
    const Ints magnitude = MagnitudeOf(values[k]);
    const Ints point = ShiftRight<kFractionBits>(Min(magnitude, scale) + fractions[k]);
    codes[k] = Max(point - base, kSigned ? SplatInt(0) : Min(magnitude, SplatInt(1)));
  }
  if (special) {
    SHARDLINE_EACH_VECTOR(k)
    codes[k] = SpecialCode(values[k], codes[k], SplatInt(kMost - 1), kMost);
  }
  if constexpr (kSigned) {
    SHARDLINE_EACH_VECTOR(k) {
      codes[k] = codes[k] | (ShiftRight<24>(BitsOf(values[k])) & SplatInt(kMost + 1));
    }
  }
  return special ? scale | SplatInt(kSignBit) : scale;
}

template <int32_t kMost>
SHARDLINE_RULE void DecodeLog(const Integers& codes, int32_t scale, Values& values) {
  const bool special = scale < 0;
  const Ints base =
      SplatInt(((scale & kMagnitudeBits) >> kFractionBits) - (special ? kMost - 2 : kMost));
  SHARDLINE_EACH_VECTOR(k) {
    const Ints code = codes[k] & SplatInt(kMost);
    Ints bits = IfThenElse(code == SplatInt(0), code, ShiftLeft<kFractionBits>(code + base));
    if (special) {
      bits = IfThenElse(code == SplatInt(kMost - 1), SplatInt(kInfinityBits), bits);
      bits = IfThenElse(code == SplatInt(kMost), SplatInt(kNanBits), bits);
    }
    if constexpr (kMost < 255) bits = bits | (ShiftLeft<24>(codes[k]) & SplatInt(kSignBit));
    values[k] = FromBits(bits);
  }
}

// Writes the block at `to`, which is coded. A value goes up if it lies within its fraction of a
// step below the next code.
SHARDLINE_RULE void Encode(const Values& values, const Integers& fractions, Elements to) {
  auto* bytes = static_cast<uint8_t*>(to.data);
  Integers codes;
  if (to.dtype == DType::kInt4) {
    StoreScale(EncodeLinear<7>(values, fractions, codes), bytes + kBlockElements / 2);
    for (int k = 0; k < kVectors / 2; ++k) {
      codes[k] = (codes[k] & SplatInt(15)) | ShiftLeft<4>(codes[k + kVectors / 2]);
    }
    StoreBytes<kVectors / 2>(codes, bytes);
    return;
  }
  StoreScale(to.dtype == DType::kLog8         ? EncodeLog<255>(values, fractions, codes)
             : to.dtype == DType::kSignedLog8 ? EncodeLog<127>(values, fractions, codes)
                                              : EncodeLinear<127>(values, fractions, codes),
             bytes + kBlockElements);
  StoreBytes<kVectors>(codes, bytes);
}

// Reads the block at `from`, which is coded.
SHARDLINE_RULE void Decode(Elements from, Values& values) {
  const auto* bytes = static_cast<const uint8_t*>(from.data);
  Integers codes;
  if (from.dtype == DType::kInt4) {
    LoadBytes<kVectors / 2>(bytes, codes);
    for (int k = 0; k < kVectors / 2; ++k) {
      codes[k + kVectors / 2] = ShiftRight<28>(ShiftLeft<24>(codes[k]));
      codes[k] = ShiftRight<28>(ShiftLeft<28>(codes[k]));
    }
    DecodeLinear<7>(codes, LoadScale(bytes + kBlockElements / 2), values);
    return;
  }
  LoadBytes<kVectors>(bytes, codes);
  const int32_t scale = LoadScale(bytes + kBlockElements);
  if (from.dtype == DType::kLog8) {
    DecodeLog<255>(codes, scale, values);
  } else if (from.dtype == DType::kSignedLog8) {
    DecodeLog<127>(codes, scale, values);
  } else {
    SHARDLINE_EACH_VECTOR(k) codes[k] = ShiftRight<24>(ShiftLeft<24>(codes[k]));
    DecodeLinear<127>(codes, scale, values);
  }
}
