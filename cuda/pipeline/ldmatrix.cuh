// Loading a warp's tensor-core fragments from shared memory.
#pragma once

#include "pipeline/cp_async.cuh"

namespace sgmm {

// Four 8 x 8 matrices of 16-bit entries. Lane 8j + i gives the address of row i of matrix j.
template <bool kTransposed = false>
__device__ uint4 ldmatrix(const void* shared) {
  uint4 pairs;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
                 : "r"(shared_address(shared))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
                 : "r"(shared_address(shared))
                 : "memory");
  }
  return pairs;
}

}  // namespace sgmm
