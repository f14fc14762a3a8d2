// MXFP8 or blockwise E4M3 that is stored as the bfloat16 values which its codes stand for. Hopper's
// GEMMs take those values wherever they upcast the weights too.
#pragma once

#include "quantize/encode.cuh"

namespace sgmm {

// The scale of a block of 128 is a float32, and that of a block of 32 an E8M0.
template <int kBlock>
constexpr DType kScaleOfBlock = kBlock == kTile ? DType::kF32 : DType::kE8M0;

// Eight E4M3 codes times their scale. A value that quantization rounded up to 2^128 becomes the
// largest finite one.
template <int kBlock>
__device__ Vec8<DType::kBF16> upcast_codes(uint2 codes, uint32_t scale_bits) {
  const float scale =
      kBlock == kTile ? __uint_as_float(scale_bits) : upcast_e8m0(scale_bits & 0xff);
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = upcast_pair<DType::kE4M3>((i < 2 ? codes.x : codes.y) >> i % 2 * 16);
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;"
        : "=r"(words[i])
        : "f"(pair.y * scale), "f"(pair.x * scale));
  }
  return {{{words[0], words[1], words[2], words[3]}}};
}

// Quantizes and upcasts eight values, whose block has the magnitude `amax`.
template <int kBlock, DType kType>
__device__ Vec8<DType::kBF16> through_e4m3(const Vec8<kType>& values, float amax) {
  const Scale scale = power_of_two_scale(amax, DType::kE4M3, kScaleOfBlock<kBlock>);
  return upcast_codes<kBlock>(encode_vec8(values, scale.inverse), scale.bits);
}

// Stores 32 values from index `first` of `data` on, but no fragment that starts after the first
// `count`. Two neighbouring lanes have one fragment each, and the whole warp must call it. The
// lanes trade halves, so that each store fills whole sectors of 32 bytes.
template <int kBlock>
__device__ void store_upcast_fragments(uint4 codes, uint32_t scale_bits, void* data, int64_t first,
                                       int count) {
  const bool odd = lane_index() % 2;
  const uint2 traded{__shfl_xor_sync(kWholeWarp, odd ? codes.x : codes.z, 1),
                     __shfl_xor_sync(kWholeWarp, odd ? codes.y : codes.w, 1)};
  const uint2 halves[] = {odd ? traded : uint2{codes.x, codes.y},
                          odd ? uint2{codes.z, codes.w} : traded};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (kFragmentSize * i >= count) break;
    __stcs(static_cast<uint4*>(data) + (first >> 3) + 2 * i + odd,
           upcast_codes<kBlock>(halves[i], scale_bits).chunks[0]);
  }
}

}  // namespace sgmm
