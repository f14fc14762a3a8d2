// Reorders 128 elements of each token, so that FP4 weights can be upcast as they lie.
//
// A wgmma wants elements 2j and 2j + 1 of every eight from lane j of four, which would have each
// lane pick single bytes from a row. A sum does not mind its order, so lane j takes weights 32j to
// 32j + 31 instead, as `spread_e2m1_word` pairs them, and the few tokens are moved to match: pair j
// of eight number 4w + i becomes elements 32j + 8w + i and the fourth after it.
#pragma once

#include "common/groups.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm::sm90 {

// For a whole warp, in two swizzled boxes of 64 elements.
template <int kTokens>
__device__ void reorder_tokens(uint8_t (&boxes)[2][kTokens][kBoxWidthBytes], int tokens) {
  const int w = lane_index() / 8;
#pragma unroll
  for (int first = 0; first < kTokens; first += 8) {
    if (first >= tokens) break;
    const int row = lane_index() % 8;
    const auto eight = [&](int index) {
      return reinterpret_cast<uint4*>(boxes[index / 8][first + row]) + (index % 8 ^ row);
    };
    const uint4 from[] = {*eight(w), *eight(4 + w), *eight(8 + w), *eight(12 + w)};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int j) {
        return __byte_perm(i < 2 ? from[j].x : from[j].y, i < 2 ? from[j].z : from[j].w,
                           i % 2 ? 0x7632 : 0x5410);
      };
      *eight(4 * w + i) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
}

}  // namespace sgmm::sm90
