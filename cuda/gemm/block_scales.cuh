// Indexing block scales, and applying those of over 8 bits to bfloat16 elements.
#pragma once

#include <cfloat>

#include "common/casts.cuh"

namespace sgmm {

__device__ inline int log2_of(int power_of_two) { return 31 - __clz(power_of_two | 1); }

// A scale as a product. `exact` is a bfloat16 pair that multiplies elements without rounding. A
// kernel keeps its accumulator in units of `rest`, which is near 1, so that a change of unit from
// one block to the next cannot overflow.
struct SplitScale {
  uint32_t exact;
  float rest;
};

__device__ inline SplitScale split_scale(float scale) {
  const bool is_finite = fabsf(scale) <= FLT_MAX, is_split = is_finite && scale != 0.f;
  const uint32_t exponent = min(max(__float_as_uint(scale) >> 23 & 255, 1u), 253u);
  const uint32_t otherwise = is_finite ? 0 : 0x7fff7fffu;
  return {is_split ? power_pair(exponent) : otherwise,
          is_split ? scale * __uint_as_float((254 - exponent) << 23) : 1.f};
}

// What takes an accumulator from one `rest` to the next.
__device__ inline float change_of_unit(float from, float to) {
  return from == to ? 1.f : __fdividef(from, to);
}

}  // namespace sgmm
