// A warp's part of a tile's sums, in the two ways in which eight warps share a tile. For the
// epilogue, each can write the `down`th 16 of its rows to a patch of shared memory.
#pragma once

#include "gemm/sm80/tiles.cuh"

namespace sgmm::sm80 {

// Two warps down and four across.
template <int kTileCols_>
struct PlainSums {
  static constexpr int kTileCols = kTileCols_, kRows = kTileRows / 2, kCols = kTileCols / 4;
  using Line = float[kCols + 8];

  float values[kRows / 16][kCols / 8][4];

  __device__ static int first_row() { return threadIdx.x / 128 * kRows; }
  __device__ static int first_col() { return threadIdx.x / 32 % 4 * kCols; }

  __device__ void write(Line* patch, int down) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) {
      const float* pair = &values[down][i / 2][i % 2 * 2];
      reinterpret_cast<float2*>(patch[lane / 4 + i % 2 * 8])[i / 2 * 4 + lane % 4] = {pair[0],
                                                                                      pair[1]};
    }
  }
};

// Eight warps across, with A and B swapped. Of every eight rows, lane 4g + t holds 2t and 2t + 1,
// and of the columns 4g to 4g + 3.
struct SwappedSums {
  static constexpr int kTileCols = 256, kRows = kTileRows, kCols = kTileCols / 8;
  using Line = float[kCols + 4];

  float values[kRows / 8][2][4];

  __device__ static int first_row() { return 0; }
  __device__ static int first_col() { return threadIdx.x / 32 * kCols; }

  __device__ void write(Line* patch, int down) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& [left, right] = values[2 * down + i / 2];
      const int row = i % 2;
      reinterpret_cast<float4*>(patch[i / 2 * 8 + lane % 4 * 2 + row])[lane / 4] = {
          left[row], left[row + 2], right[row], right[row + 2]};
    }
  }
};

}  // namespace sgmm::sm80
