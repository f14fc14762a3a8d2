// What the lanes of a warp do together.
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

}  // namespace sgmm
