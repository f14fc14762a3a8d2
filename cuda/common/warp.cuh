// What the lanes of a warp, or the warps of a CTA, do together.
#pragma once

#include "common/formats.h"

namespace sgmm {

constexpr unsigned kWholeWarp = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % 32; }

// The lane index, read anew at each call. The compiler then cannot hoist what derives from it out
// of a loop, where it would occupy registers.
__device__ inline int fresh_lane_index() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Tells the compiler that a warp's lanes agree, so that it can use uniform registers and branches.
__device__ inline int warp_uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Finds the last index below `count` for which `holds` is true, or 0 if there is none. `holds` must
// be true up to some index and false after it. The whole warp must call this: each round of the
// search tests 32 indices.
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

// Returns the sum of `value` over the threads before this one, and over all threads. The whole CTA
// must call it, and must synchronise before it uses `warp_totals` again.
template <int kWarps>
__device__ int2 scan_in_cta(int value, int (&warp_totals)[kWarps]) {
  const int inclusive = scan_in_warp(value);
  if (lane_index() == 31) warp_totals[threadIdx.x / 32] = inclusive;
  __syncthreads();
  const int warp_total = lane_index() < kWarps ? warp_totals[lane_index()] : 0;
  const int before =
      __reduce_add_sync(kWholeWarp, lane_index() < threadIdx.x / 32 ? warp_total : 0);
  return {before + inclusive - value, __reduce_add_sync(kWholeWarp, warp_total)};
}

}  // namespace sgmm
