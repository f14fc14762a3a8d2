// mma.sync, with which a warp multiplies a 16-row A by an 8-column B over 32 bytes of K. CuTe
// supplies the instructions.
//
// Each lane holds a fragment of each matrix. With K counted in 4-byte words, lane 4g + t has:
//   a.x, a.z          row g,     words t and t + 4
//   a.y, a.w          row g + 8, words t and t + 4
//   b_low, b_high     column g,  words t and t + 4
//   acc[0], acc[1]    row g,     columns 2t and 2t + 1
//   acc[2], acc[3]    row g + 8, columns 2t and 2t + 1
#pragma once

#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

#include "common/formats.h"
#include "pipeline/cp_async.cuh"
#include "pipeline/ldmatrix.cuh"

namespace sgmm::sm80 {

template <DType kA, DType kB>
struct MmaSync;

#define SGMM_MMA_SYNC(a, b, prefix)          \
  template <>                                \
  struct MmaSync<DType::k##a, DType::k##b> { \
    using Op = cute::prefix##a##b##F32_TN;   \
  };
SGMM_MMA_SYNC(BF16, BF16, SM80_16x8x16_F32)
SGMM_MMA_SYNC(F16, F16, SM80_16x8x16_F32)
SGMM_MMA_SYNC(E4M3, E4M3, SM89_16x8x32_F32)
SGMM_MMA_SYNC(E4M3, E5M2, SM89_16x8x32_F32)
SGMM_MMA_SYNC(E5M2, E4M3, SM89_16x8x32_F32)
SGMM_MMA_SYNC(E5M2, E5M2, SM89_16x8x32_F32)
#undef SGMM_MMA_SYNC

template <DType kA, DType kB = kA>
__device__ void mma(float (&acc)[4], uint4 a, uint32_t b_low, uint32_t b_high) {
  MmaSync<kA, kB>::Op::fma(acc[0], acc[1], acc[2], acc[3], a.x, a.y, a.z, a.w, b_low, b_high,
                           acc[0], acc[1], acc[2], acc[3]);
}

}  // namespace sgmm::sm80
