// mma.sync, a warp's matrix multiply of 16 x 8 results over 32 bytes of K. CuTe supplies the
// instructions.
//
// Lane 4g + t holds rows g and g + 8 of A and of the result, and column g of B. Of K it holds word
// t of the near and of the far 16 bytes, and of the result columns 2t and 2t + 1.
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

// `a` holds the near words of both rows, and then the far ones.
template <DType kA, DType kB = kA>
__device__ void mma(float (&acc)[4], uint4 a, uint32_t b_near, uint32_t b_far) {
  MmaSync<kA, kB>::Op::fma(acc[0], acc[1], acc[2], acc[3], a.x, a.y, a.z, a.w, b_near, b_far,
                           acc[0], acc[1], acc[2], acc[3]);
}

}  // namespace sgmm::sm80
