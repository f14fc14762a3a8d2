// A warp's accumulator, for the two ways in which eight warps share a tile. For the epilogue,
// `write` copies 16 of its rows, from `16 * m_tile` on, to a row-major patch of shared memory. The
// padding of a `PatchRow` avoids bank conflicts.
#pragma once

#include "gemm/sm80/tiles.cuh"

namespace sgmm::sm80 {

// The warps form a grid of 2 x 4. `values[m][n]` is the fragment of the mma.sync at rows 16m and
// columns 8n of the warp's part.
template <int kTileCols_>
struct PlainAccumulator {
  static constexpr int kTileCols = kTileCols_, kRows = kTileRows / 2, kCols = kTileCols / 4;
  using PatchRow = float[kCols + 8];

  float values[kRows / 16][kCols / 8][4];

  __device__ static int first_row() { return threadIdx.x / 128 * kRows; }
  __device__ static int first_col() { return threadIdx.x / 32 % 4 * kCols; }

  __device__ void write(PatchRow* patch, int m_tile) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) {
      const float* pair = &values[m_tile][i / 2][i % 2 * 2];
      reinterpret_cast<float2*>(patch[lane / 4 + i % 2 * 8])[i / 2 * 4 + lane % 4] = {pair[0],
                                                                                      pair[1]};
    }
  }
};

// A and B are swapped, and each warp has all 128 rows of 32 columns. In `values[n]`, lane 4g + t
// holds rows 8n + 2t and 8n + 2t + 1 of columns 4g to 4g + 3.
struct SwappedAccumulator {
  static constexpr int kTileCols = 256, kRows = kTileRows, kCols = kTileCols / 8;
  using PatchRow = float[kCols + 4];

  float values[kRows / 8][2][4];

  __device__ static int first_row() { return 0; }
  __device__ static int first_col() { return threadIdx.x / 32 * kCols; }

  __device__ void write(PatchRow* patch, int m_tile) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& [left, right] = values[2 * m_tile + i / 2];
      const int row = i % 2;
      reinterpret_cast<float4*>(patch[i / 2 * 8 + lane % 4 * 2 + row])[lane / 4] = {
          left[row], left[row + 2], right[row], right[row + 2]};
    }
  }
};

}  // namespace sgmm::sm80
