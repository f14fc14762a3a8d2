// What the lanes of a warp, or the warps of a CTA, do together.
#pragma once

#include "common/formats.h"

namespace sgmm {

constexpr unsigned kWholeWarp = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % 32; }

// The same, read anew, so that what derives from it is not hoisted out of a loop into registers.
__device__ inline int fresh_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Tells the compiler that a warp's lanes agree, so that it can use uniform registers and branches.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// The last index below `count` that `holds`, which is true up to some point, or else 0. A 32-way
// search, for a whole warp.
template <class Predicate>
__device__ int last_where(int count, Predicate holds) {
  int found = 0;
  for (int range = count; range > 1;) {
    const int stride = ceil_div(range, 32), step = lane_index() * stride;
    const bool reached = step < range && found + step < count && holds(found + step);
    found += (31 - __clz(__ballot_sync(kWholeWarp, reached) | 1)) * stride;
    range = stride;
  }
  return found;
}

// The sum of `value` among each `kLanes` neighbouring lanes. The whole warp must call it.
template <int kLanes>
__device__ float sum_in_lanes(float value) {
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2)
    value += __shfl_xor_sync(kWholeWarp, value, lanes);
  return value;
}

// The inclusive prefix sum of `value` over the lanes. The whole warp must call it.
__device__ inline int scan_in_warp(int value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The sum of `value` over the threads before this one, and over all. For a whole CTA, which must
// synchronise before it uses `of_warps` again.
template <int kWarps>
__device__ int2 scan_in_cta(int value, int (&of_warps)[kWarps]) {
  const int inclusive = scan_in_warp(value);
  if (lane_index() == 31) of_warps[threadIdx.x / 32] = inclusive;
  __syncthreads();
  const int of_warp = lane_index() < kWarps ? of_warps[lane_index()] : 0;
  const int before = __reduce_add_sync(kWholeWarp, lane_index() < threadIdx.x / 32 ? of_warp : 0);
  return {before + inclusive - value, __reduce_add_sync(kWholeWarp, of_warp)};
}

}  // namespace sgmm
