// Loading a warp's tensor-core fragments from shared memory.
#pragma once

#include <cute/arch/copy_sm75.hpp>

namespace sgmm {

// Loads four 8 x 8 matrices of 16-bit entries. Lane 8j + i gives the address of row i of matrix j.
// Lane 4g + t receives entries 2t and 2t + 1 of row g of each matrix, or of its transpose.
template <bool kTransposed = false>
__device__ uint4 ldmatrix(const void* shared) {
  using Op = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  uint4 pairs;
  Op::copy(*static_cast<const cute::uint128_t*>(shared), pairs.x, pairs.y, pairs.z, pairs.w);
  return pairs;
}

}  // namespace sgmm
