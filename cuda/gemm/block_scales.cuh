// Applying block scales of more than 8 bits, such as float32 ones, on the bfloat16 tensor cores.
//
// An element times such a scale would be rounded in bfloat16. So the scale is split: its power of
// two multiplies the elements, exactly, and its residual, which is near 1, stays out of the
// products. The accumulator holds the true sum divided by the current block's residual, and is
// rescaled between blocks. With residuals r0 and r1, and products p0 and p1 that lack them:
//   block 0   acc = p0
//   block 1   acc = p0 * r0 / r1 + p1
//   the end   acc = p0 * r0 + p1 * r1   (rescaled to a residual of 1)
#pragma once

#include <cfloat>

#include "common/casts.cuh"

namespace sgmm {

__device__ inline int log2_of(int value) { return 31 - __clz(value | 1); }

struct SplitScale {
  uint32_t power_of_two;  // twice, as a bfloat16 pair; 0 or NaN if the scale is 0 or not finite
  float residual;
};

__device__ inline SplitScale split_scale(float scale) {
  const bool is_finite = fabsf(scale) <= FLT_MAX, is_split = is_finite && scale != 0.f;
  const uint32_t exponent = min(max(__float_as_uint(scale) >> 23 & 255, 1u), 253u);
  const uint32_t otherwise = is_finite ? 0 : 0x7fff7fffu;
  return {is_split ? power_pair(exponent) : otherwise,
          is_split ? scale * __uint_as_float((254 - exponent) << 23) : 1.f};
}

// The factor that rescales an accumulator from one block's residual to the next one's.
__device__ inline float rescale_factor(float from, float to) {
  return from == to ? 1.f : __fdividef(from, to);
}

}  // namespace sgmm
