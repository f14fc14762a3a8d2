// Finding the amax of a block, and encoding scaled values as FP8 or FP4.
#pragma once

#include "common/scale_formulas.cuh"
#include "quantize/tile.cuh"

namespace sgmm {

// The largest magnitude in the block of `block` elements to which this fragment belongs, or NaN if
// the block has one. Neighbouring lanes hold the block's other fragments.
__device__ inline float block_amax(const Fragment& values, int block) {
  float amax = fabsf(values[0]);
#pragma unroll
  for (int i = 1; i < kFragmentSize; ++i) amax = max_nan(amax, fabsf(values[i]));
#pragma unroll
  for (int lanes = 1; lanes < kFragmentsPerRow; lanes *= 2) {
    if (lanes * kFragmentSize < block)
      amax = max_nan(amax, __shfl_xor_sync(kWholeWarp, amax, lanes));
  }
  return amax;
}

// The largest `amax` of the warp. Non-negative floats have the order of their bits.
__device__ inline float amax_in_warp(float amax) {
  return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(amax)));
}

// The largest `amax` of the whole CTA, which may use `warp_maxima` again after its next barrier.
__device__ inline float amax_in_cta(float amax, unsigned* warp_maxima) {
  constexpr int kWarps = kQuantizeThreads / 32;
  const unsigned warp_max = __reduce_max_sync(kWholeWarp, __float_as_uint(amax));
  if (lane_index() == 0) warp_maxima[threadIdx.x / 32] = warp_max;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kWholeWarp, warp_maxima[lane_index() % kWarps]));
}

// Scales and rounds a fragment. That gives 16 bytes of FP8, or 8 bytes of FP4 and then zeros.
template <DType kElement>
__device__ uint4 encode_as(const Fragment& values, float inverse) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kFragmentSize; i += 2) {
    const int bit = i * bits_of(kElement);
    words[bit / 32] |= quantize_pair<kElement>({values[i], values[i + 1]}, inverse) << bit % 32;
  }
  return {words[0], words[1], words[2], words[3]};
}

// The FP8 codes of `value(0)` to `value(3)`.
template <DType kElement = DType::kE4M3>
__device__ uint32_t encode_four(auto value) {
  const uint16_t low = downcast_pair<kElement>(value(0), value(1));
  const uint16_t high = downcast_pair<kElement>(value(2), value(3));
  uint32_t codes;  // joined in this way, the second conversion does the joining
  asm("mov.b32 %0, {%1, %2};" : "=r"(codes) : "h"(low), "h"(high));
  return codes;
}

// Scales eight values, and rounds them to FP8.
template <DType kElement = DType::kE4M3, DType kType>
__device__ uint2 encode_vec8(const Vec8<kType>& values, float inverse) {
  const auto four = [&](int first) {
    return encode_four<kElement>([&](int i) { return __fmul_rn(values[first + i], inverse); });
  };
  return {four(0), four(4)};
}

}  // namespace sgmm
