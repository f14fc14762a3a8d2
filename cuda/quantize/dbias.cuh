// The column sums of one tile, in a fixed order.
#pragma once

#include "quantize/tile.cuh"

namespace sgmm {

// Lives in shared memory.
class TileSums {
 public:
  // Takes the sums that `fill` left. For the whole CTA.
  __device__ void post(const float (&sums)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float of_warp = sums[i] + __shfl_xor_sync(kWholeWarp, sums[i], 16);
      if (lane_index() < 16) of_warps_[threadIdx.x / 32][i][lane_index()] = of_warp;
    }
  }

  // After a barrier.
  __device__ void store(float* columns, int count) const {
    if (threadIdx.x >= count) return;
    float sum = 0.f;
#pragma unroll
    for (const auto& of_warp : of_warps_) sum += of_warp[threadIdx.x % 8][threadIdx.x / 8];
    columns[threadIdx.x] = sum;
  }

 private:
  float of_warps_[kQuantizeThreads / 32][8][kTile / 8 + 4];
};

}  // namespace sgmm
