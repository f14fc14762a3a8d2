// The recipes' formulas for a block's scale. Each starts from the block's amax, its largest
// magnitude. An amax that is infinite or NaN gives a NaN scale.
#pragma once

#include <cfloat>

#include "common/casts.cuh"

namespace sgmm {

constexpr uint32_t kNanBits = 0x7fffffffu;

struct Scale {
  float inverse;  // what the elements are multiplied by before they are rounded
  uint32_t bits;  // the scale in the format in which it is stored
};

// Two values divided by their scale, and rounded to `kElement`.
template <DType kElement>
__device__ uint32_t quantize_pair(float2 values, float inverse) {
  return downcast_pair<kElement>(__fmul_rn(values.x, inverse), __fmul_rn(values.y, inverse));
}

__device__ inline float exact_scale(float amax, DType element) {
  float per_largest;
  with_format<DType::kE4M3, DType::kE5M2, DType::kE2M1>(
      element, [&](auto type) { per_largest = 1.f / MiniFloat<type.value>::kLargest; });
  return __fmul_rn(amax, per_largest);
}

// Rounds the exact scale up to a power of two: adding a full mantissa to its bits carries into the
// exponent, unless the mantissa was zero. The smallest scale is 2^-126 in float32, and 2^-127 in
// E8M0.
__device__ inline Scale power_of_two_scale(float amax, DType element, DType stored) {
  const uint32_t bits = __float_as_uint(exact_scale(amax, element));
  const uint32_t exponent =
      bits <= 0x00400000u ? stored == DType::kF32 : (bits + 0x007fffffu) >> 23;
  const uint32_t code = stored == DType::kF32 ? exponent << 23 : exponent;
  return {__uint_as_float((254 - exponent) << 23), amax <= FLT_MAX ? code : kNanBits};
}

__device__ inline Scale amax_scale(float amax, DType element) {
  const float scale = fmaxf(exact_scale(amax, element), FLT_MIN);
  return {__frcp_rn(scale), amax <= FLT_MAX ? __float_as_uint(scale) : kNanBits};
}

// NVFP4's scale for a whole group, which brings its blocks' scales into E4M3's range.
__device__ inline Scale two_level_group_scale(float group_amax) {
  constexpr float kRange = MiniFloat<DType::kE4M3>::kLargest * MiniFloat<DType::kE2M1>::kLargest;
  const float inverse = group_amax == 0.f ? 1.f : fminf(__fdiv_rn(kRange, group_amax), FLT_MAX);
  return {inverse, group_amax <= FLT_MAX ? __float_as_uint(__frcp_rn(inverse)) : kNanBits};
}

// NVFP4's E4M3 scale for one block, which is relative to its group's scale.
__device__ inline Scale two_level_scale(float amax, Scale group_scale) {
  const float wanted = __fmul_rn(amax, exact_scale(group_scale.inverse, DType::kE2M1));
  const uint32_t code = downcast_pair<DType::kE4M3>(wanted, 0.f);
  const float scale =
      __fmul_rn(upcast_pair<DType::kE4M3>(code).x, __uint_as_float(group_scale.bits));
  return {fminf(__frcp_rn(scale), FLT_MAX), code};
}

}  // namespace sgmm
