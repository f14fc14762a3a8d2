// Conversions between float32 and the narrow formats. Most take a pair: two values packed into one
// word, the first in the low bits. A code is the bit pattern of an FP8, FP4 or INT4 element.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/formats.h"

namespace sgmm {

// Unlike fmaxf and fminf, these keep a NaN.
__device__ inline float max_nan(float left, float right) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(left), "f"(right));
  return result;
}

__device__ inline float min_nan(float left, float right) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(left), "f"(right));
  return result;
}

// Two 16-bit values travel as one word. These convert to and from the type of CUDA's intrinsics.
template <DType kType>
__device__ auto as_half2(uint32_t pair) {
  using Half2 = std::conditional_t<kType == DType::kF16, __half2, __nv_bfloat162>;
  return reinterpret_cast<Half2&>(pair);
}

__device__ uint32_t as_word(auto half2) { return reinterpret_cast<uint32_t&>(half2); }

template <DType kType>
struct MiniFloat;

template <>
struct MiniFloat<DType::kE4M3> {
  static constexpr int kMantissaBits = 3, kMinExponent = -6;
  static constexpr float kLargest = 448.f;
};

template <>
struct MiniFloat<DType::kE5M2> {
  static constexpr int kMantissaBits = 2, kMinExponent = -14;
  static constexpr float kLargest = 57344.f;
};

template <>
struct MiniFloat<DType::kE2M1> {
  static constexpr int kMantissaBits = 1, kMinExponent = 0;
  static constexpr float kLargest = 6.f;
};

// Rounds to nearest even, where the hardware has no such cast. It adds a power of two so large that
// the sum's ulp equals the format's spacing, so the adder does the rounding. Values out of range,
// and NaN, saturate.
template <DType kType>
__device__ uint32_t round_in_software(float value) {
  using Format = MiniFloat<kType>;
  constexpr uint32_t kSmallestNormal = (127 + Format::kMinExponent) << 23;
  constexpr int kDropped = 23 - Format::kMantissaBits;
  const float magnitude = fminf(fabsf(value), Format::kLargest);
  const uint32_t binade = max(__float_as_uint(magnitude) & 0x7f800000u, kSmallestNormal);
  const uint32_t bias = binade + (kDropped << 23);
  const uint32_t ulps = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(bias))) - bias;
  const uint32_t sign = __float_as_uint(value) >> 31 << (bits_of(kType) - 1);
  return (ulps + ((binade - kSmallestNormal) >> kDropped)) | sign;
}

// Rounds to nearest even; the formats of 8 bits or fewer saturate.
template <DType kType>
__device__ uint32_t downcast_pair(float first, float second) {
  if constexpr (kType == DType::kBF16) {
    return as_word(__floats2bfloat162_rn(first, second));
  } else if constexpr (kType == DType::kF16) {
    return as_word(__floats2half2_rn(first, second));
#if __CUDA_ARCH__ >= 890
  } else if constexpr (kType == DType::kE4M3) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
  } else if constexpr (kType == DType::kE5M2) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
#endif
  } else {
    return round_in_software<kType>(first) | round_in_software<kType>(second) << bits_of(kType);
  }
}

// `spread_e2m1_pair`, below, gives values that are too small by 2 to this power.
constexpr uint32_t kSpreadBinades = 126;

// Turns the two E2M1 codes of a byte into a bfloat16 pair that is 2^126 too small. A code's bits
// only move, to the lowest exponents, where E2M1's subnormal 0.5 is a subnormal too:
//   E2M1 `s ee m`  ->  bfloat16 `s 000000ee m000000`
// Each multiplication adds two shifted copies of its input, and the mask keeps the wanted bits.
__device__ inline uint32_t spread_e2m1_pair(uint32_t byte) {
  const uint32_t codes = byte * (1 << 6 | 1 << 18) & 0x03c003c0u;
  return codes * (1 | 1 << 6) & 0x81c081c0u;
}

// Multiplies two pairs of bfloat16 or float16 values, element by element.
template <DType kType = DType::kBF16>
__device__ uint32_t multiply_pairs(uint32_t left, uint32_t right) {
  return as_word(__hmul2_rn(as_half2<kType>(left), as_half2<kType>(right)));
}

// Takes each bit from `where_set` if `mask` has it, and else from `elsewhere`. Written in C++, this
// compiles to two instructions instead of one.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(where_set), "r"(elsewhere));
  return bits;
}

// Packs two floats that bfloat16 holds exactly, by keeping their high halves.
__device__ inline uint32_t truncate_pair(float2 values) {
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

// A bfloat16 pair in which both values are 2^(exponent - 127).
__device__ inline uint32_t power_pair(uint32_t exponent) { return exponent * 0x00800080u; }

// Converts the INT4 codes in bits 0-3 and 16-19 to a bfloat16 or float16 pair. Each code plus 8
// becomes the last mantissa bits of a number whose ulp is 1 (1024 in float16, 128 in bfloat16).
// Subtracting that number plus 8 leaves the code's value.
template <DType kType>
__device__ uint32_t upcast_int4_halves(uint32_t halves) {
  constexpr uint32_t kBias = kType == DType::kF16 ? 0x64086408u : 0x43084308u;
  uint32_t pair;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(pair) : "r"(halves), "r"(0x000f000fu), "r"(kBias));
  const auto biased = as_half2<kType>(pair), bias = as_half2<kType>(kBias);
  if constexpr (kType == DType::kF16) return as_word(__hsub2_rn(biased, bias));
  return as_word(__hfma2(bias, as_half2<kType>(0xbf80bf80u), biased));  // 0xbf80 is -1
}

// Converts the two FP8 codes in the low half of `pair` to float16, exactly.
template <DType kType>
__device__ uint32_t fp8_pair_to_f16(uint32_t pair) {
  const uint32_t bytes = __byte_perm(pair, 0, 0x1404);
  if constexpr (kType == DType::kE5M2) return bytes;
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(pair)));
  return halves;
#else
  const uint32_t magnitudes = bytes >> 1 & 0x3f803f80u;
  const uint32_t nans = (magnitudes + 0x00800080u) & 0x40004000u;
  return multiply_pairs<DType::kF16>(bytes & 0x80008000u | magnitudes | nans, 0x5c005c00u);  // 256
#endif
}

// Converts a pair to float32, exactly. Bits of `pair` above the two values are ignored.
template <DType kType>
__device__ float2 upcast_pair(uint32_t pair) {
  if constexpr (kType == DType::kBF16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else if constexpr (kType == DType::kF16) {
    return __half22float2(__builtin_bit_cast(__half2_raw, pair));
  } else if constexpr (is_fp8(kType)) {
    return upcast_pair<DType::kF16>(fp8_pair_to_f16<kType>(pair));
  } else {
    static_assert(kType == DType::kE2M1);
    const float2 small = upcast_pair<DType::kBF16>(spread_e2m1_pair(pair & 0xff));
    return {small.x * 0x1p126f, small.y * 0x1p126f};
  }
}

// E8M0 is a bare exponent. Byte 0 is 2^-127, a subnormal in float32, and byte 255 is NaN.
__device__ inline float upcast_e8m0(uint32_t byte) {
  return __uint_as_float(byte == 255 ? 0x7fffffffu : max(byte << 23, 0x00400000u));
}

// Converts one scale, bias or router weight. The word's other bits must be zero.
template <DType kType>
__device__ float number_from_bits(uint32_t bits) {
  if constexpr (kType == DType::kF32) {
    return __uint_as_float(bits);
  } else if constexpr (kType == DType::kE8M0) {
    return upcast_e8m0(bits);
  } else {
    return upcast_pair<kType>(bits).x;
  }
}

template <int kBits>
using Unsigned =
    std::conditional_t<kBits == 8, uint8_t, std::conditional_t<kBits == 16, uint16_t, uint32_t>>;

template <DType kType>
__device__ float read_number(const void* array, int64_t index) {
  return number_from_bits<kType>(static_cast<const Unsigned<bits_of(kType)>*>(array)[index]);
}

}  // namespace sgmm
