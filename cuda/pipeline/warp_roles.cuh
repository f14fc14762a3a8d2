// Warp specialization: electing a lane, moving registers between warpgroups, and stmatrix.
#pragma once

#include "pipeline/ldmatrix.cuh"

namespace sgmm::sm90 {

__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kCount>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ inline void stmatrix(void* shared, uint4 pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared)),
               "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
               : "memory");
}

}  // namespace sgmm::sm90
