// A 128 x 128 tile in registers. Each thread holds a patch of 8 x 8 elements, from row
// `patch_row()` and column `fill_col()` on.
#pragma once

#include "quantize/tile.cuh"

namespace sgmm {

constexpr int kPatchEdge = 8;
using PatchCodes = uint2[kPatchEdge];  // FP8

__device__ inline int patch_row() { return fill_row() * kPatchEdge; }

// Transposes a tile of FP8 codes. An object of this class lies in shared memory.
class CodeTransposer {
 public:
  // Replaces this thread's patch by its patch of the transposed tile. The whole CTA must call it,
  // and must pass a barrier before it does so again.
  __device__ void transpose(PatchCodes& codes) {
#pragma unroll
    for (int i = 0; i < kPatchEdge; i += 4) {
      transpose_bytes(codes[i].x, codes[i + 1].x, codes[i + 2].x, codes[i + 3].x);
      transpose_bytes(codes[i].y, codes[i + 1].y, codes[i + 2].y, codes[i + 3].y);
    }
    // The swizzle keeps both the writes and the reads free of bank conflicts.
    const int slot = fill_row() ^ fill_col() / kPatchEdge;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      columns_[fill_col() + i][slot] = {codes[i].x, codes[i + 4].x};
      columns_[fill_col() + i + 4][slot] = {codes[i].y, codes[i + 4].y};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPatchEdge; ++i) codes[i] = columns_[patch_row() + i][slot];
  }

 private:
  // Transposes 4 x 4 bytes.
  __device__ static void transpose_bytes(uint32_t& a, uint32_t& b, uint32_t& c, uint32_t& d) {
    const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
    const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
    a = __byte_perm(ab_low, cd_low, 0x5410), b = __byte_perm(ab_low, cd_low, 0x7632);
    c = __byte_perm(ab_high, cd_high, 0x5410), d = __byte_perm(ab_high, cd_high, 0x7632);
  }

  uint2 columns_[kTile][kTile / kPatchEdge];
};

}  // namespace sgmm
