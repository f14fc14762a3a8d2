// Reorders each 128 elements of a token, so that FP4 weights can be upcast in the order in which
// they are stored.
//
// Four lanes supply a row of a wgmma's A, and lane j must give elements 2j and 2j + 1 of every
// eight. In FP4, each lane would have to pick single bytes from all over the row. But a dot product
// may take K in any order. So lane j reads weights 32j to 32j + 31 in one load, pairs them as
// `spread_e2m1_word` does, and the few tokens are moved to match. For w, i and j from 0 to 3,
// positions 32w + 8i + 2j and the next get elements 32j + 8w + i and 32j + 8w + i + 4:
//   positions  0-7     0   4  32  36  64  68   96  100
//   positions  8-15    1   5  33  37  65  69   97  101
//   positions 32-39    8  12  40  44  72  76  104  108
#pragma once

#include "common/groups.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace sgmm::sm90 {

// Elements i and i + 4 of eight.
__device__ inline uint32_t reordered_pair(const uint4& eight, int i) {
  return __byte_perm(i < 2 ? eight.x : eight.y, i < 2 ? eight.z : eight.w, i % 2 ? 0x7632 : 0x5410);
}

// Reorders the tokens in place, in two swizzled boxes of 64 elements. The whole warp must call it.
template <int kTokens>
__device__ void reorder_tokens(uint8_t (&boxes)[2][kTokens][kBoxWidthBytes], int tokens) {
  const int w = lane_index() / 8;
#pragma unroll
  for (int first = 0; first < kTokens; first += 8) {
    if (first >= tokens) break;
    const int row = lane_index() % 8;
    const auto chunk = [&](int index) {
      return reinterpret_cast<uint4*>(boxes[index / 8][first + row]) + (index % 8 ^ row);
    };
    const uint4 from[] = {*chunk(w), *chunk(4 + w), *chunk(8 + w), *chunk(12 + w)};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int j) { return reordered_pair(from[j], i); };
      *chunk(4 * w + i) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
}

}  // namespace sgmm::sm90
