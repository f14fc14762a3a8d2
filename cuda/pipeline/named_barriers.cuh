// Barriers among some of a CTA's warps. Barrier 0 is that of `__syncthreads`, 1 to 4 belong to the
// consumer warpgroups, and 5 to the threads that run an epilogue together.
#pragma once

#include "common/warp.cuh"

namespace sgmm::sm90 {

__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
}

template <int kThreads>
__device__ void sync_epilogue() {
  asm volatile("bar.sync 5, %0;" ::"n"(kThreads) : "memory");
}

// Whether `holds` in any thread of consumer warpgroup number `warpgroup`, all of which must call
// it.
__device__ inline bool any_in_warpgroup(bool holds, int warpgroup) {
  uint32_t any;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.u32 %0, 1, 0, p;}"
      : "=r"(any)
      : "r"(uint32_t(holds)), "r"(1 + warpgroup));
  return warp_uniform(any);
}

}  // namespace sgmm::sm90
