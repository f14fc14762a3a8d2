// How quantized weights become float16 in registers, exactly, and their scales float32.
#pragma once

#include "common/casts.cuh"
#include "gemm/stream/token_format.cuh"

namespace sgmm::stream {

// A step of K covers this much of each row of weights.
constexpr int kRowBytes = 128;

// The weights' format. `kScaleK` is the shortest length of K that one scale covers, or 0 for 16-bit
// weights.
template <DType kElement_, bool kMnMajor_ = false, DType kScale_ = DType::kF32, int kScaleK_ = 0>
struct Format {
  static constexpr DType kElement = kElement_, kScale = kScale_;
  static constexpr int kScaleK = kScaleK_;
  static constexpr bool kMnMajor = kMnMajor_;
  static constexpr bool kQuantized = kScaleK > 0, kPacked = bits_of(kElement) == 4;
  static constexpr DType kMmaType = kQuantized ? DType::kF16 : kElement;
  static constexpr int kStageK = 8 * kRowBytes / bits_of(kElement);
  static constexpr int kBlocks = kQuantized ? kStageK / kBlockK : 0;
  // NVFP4's scales are loaded two at a time, so that a word covers at least 32 elements.
  static constexpr bool kScalePairs = kScaleK == 16;
  using ScaleWord = Unsigned<bits_of(kScale) * (kScalePairs ? 2 : 1)>;
  // E2M1 elements unpack 2^14 times too small, and NVFP4's scales make up 2^7 of that. The token
  // scales are multiplied by what remains.
  static constexpr float kUnpackCorrection = kElement != DType::kE2M1 ? 1
                                             : kScalePairs            ? 128
                                                                      : 16384;
};

// Converts eight 4-bit elements, which come out in the order 0 4 1 5 2 6 3 7.
template <DType kElement>
__device__ uint4 unpack(uint32_t word) {
  if constexpr (kElement == DType::kS4) {
    const auto pair = [&](int i) { return upcast_int4_halves<DType::kF16>(word >> 4 * i); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
  // Each E2M1 code `s ee m` moves into the high byte of a float16, as `s 000ee m0`.
  constexpr uint32_t kSigns = 0x80808080u, kFieldMask = 0x8e008e00u;
  const uint32_t even = select_bits(kSigns, word << 4, word << 1);
  const uint32_t odd = select_bits(kSigns, word, word >> 3);
  return {even << 8 & kFieldMask, odd << 8 & kFieldMask, even & kFieldMask, odd & kFieldMask};
}

// Converts a `ScaleWord` to the bits of a float32. NVFP4's two scales become a float16 pair
// instead, multiplied by 128.
template <class Format>
__device__ uint32_t convert_scale(uint32_t bits) {
  if constexpr (Format::kScalePairs) {
    return multiply_pairs<DType::kF16>(fp8_pair_to_f16<DType::kE4M3>(bits), 0x58005800u);
  } else if constexpr (Format::kScale == DType::kE8M0) {
    // E8M0 has 2^-127 where float32 has zero, and NaN where it has infinity: inf * 0 + inf is NaN.
    const float scale = fmaxf(__uint_as_float(bits << 23), 0x1p-127f);
    return __float_as_uint(fmaf(scale, 0.f, scale));
  } else {
    return __float_as_uint(number_from_bits<Format::kScale>(bits));
  }
}

// A partial sum spans two of NVFP4's blocks, so their scales cannot apply to it. They multiply the
// elements instead, here by the first or the second of `both`.
__device__ inline uint4 scale_elements(uint4 elements, uint32_t both, bool second) {
  const uint32_t scale = __byte_perm(both, 0, second ? 0x3232 : 0x1010);
  const auto scaled = [&](uint32_t pair) { return multiply_pairs<DType::kF16>(pair, scale); };
  return {scaled(elements.x), scaled(elements.y), scaled(elements.z), scaled(elements.w)};
}

}  // namespace sgmm::stream
