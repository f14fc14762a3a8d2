// The first step of a bias's gradient: the column sums of one tile, added in a fixed order.
#pragma once

#include "quantize/tile.cuh"

namespace sgmm {

// An object of this class lies in shared memory.
class TileSums {
 public:
  // Collects each thread's sums of its eight columns, as `fill` leaves them. The whole CTA must
  // call it.
  __device__ void collect(const float (&sums)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float warp_sum = sums[i] + __shfl_xor_sync(kWholeWarp, sums[i], 16);
      if (lane_index() < 16) warp_sums_[threadIdx.x / 32][i][lane_index()] = warp_sum;
    }
  }

  // Adds up the warps' sums, and stores the first `count` columns. A CTA barrier must come before
  // it.
  __device__ void store(float* columns, int count) const {
    if (threadIdx.x >= count) return;
    float sum = 0.f;
#pragma unroll
    for (const auto& warp_sum : warp_sums_) sum += warp_sum[threadIdx.x % 8][threadIdx.x / 8];
    columns[threadIdx.x] = sum;
  }

 private:
  float warp_sums_[kQuantizeThreads / 32][8][kTile / 8 + 4];
};

}  // namespace sgmm
