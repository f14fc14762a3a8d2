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

// The sum of `value` over the threads before this one, and over all. For a whole CTA, which must
// synchronise before it uses `of_warps` again.
template <int kWarps>
__device__ int2 scan_in_cta(int value, int (&of_warps)[kWarps]) {
  int inclusive = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, inclusive, distance);
    if (lane_index() >= distance) inclusive += earlier;
  }
  if (lane_index() == 31) of_warps[threadIdx.x / 32] = inclusive;
  __syncthreads();
  const int of_warp = lane_index() < kWarps ? of_warps[lane_index()] : 0;
  const int before = __reduce_add_sync(kWholeWarp, lane_index() < threadIdx.x / 32 ? of_warp : 0);
  return {before + inclusive - value, __reduce_add_sync(kWholeWarp, of_warp)};
}

}  // namespace sgmm
