// Lean E4M3 quantization of a tile's columns, for the recipes whose scales are local.
#pragma once

#include "quantize/pieces.cuh"
#include "quantize/quantize.h"

namespace sgmm {

// The scale of a block of 128 is a float32, and that of a block of 32 an E8M0.
template <int kBlock>
struct LocalScale {
  using Stored = std::conditional_t<kBlock == kTile, uint32_t, uint8_t>;
  Scale scale;

  __device__ explicit LocalScale(float amax)
      : scale(
            power_of_two_scale(amax, DType::kE4M3, kBlock == kTile ? DType::kF32 : DType::kE8M0)) {}

  __device__ void store(const LocalOutput& output, int64_t index) const {
    static_cast<Stored*>(output.scales)[index] = scale.bits;
  }
};

// Calls `use` with the output's block as a compile-time constant.
template <class Use>
__device__ void with_block(const LocalOutput& output, Use use) {
  if (output.block == kTile) return use(std::integral_constant<int, kTile>());
  use(std::integral_constant<int, 32>());
}

// Quantizes the tile columnwise, as tile `index` of `output`. Each of `kQuantizeThreads` values
// of `thread` takes 16 rows by 4 columns.
template <DType kType>
__device__ void write_columns(const SharedTile<kType>& tile, const LocalOutput& output, int index,
                              const Window& window, unsigned thread = threadIdx.x) {
  const unsigned piece = thread % kPiecesPerRow, col = thread / kPiecesPerRow * 4;
  const uint64_t first_column = int64_t{index} * output.pitch + window.col + col;
  Two<kType> pairs[2][kPiece], largest[2];
#pragma unroll
  for (int i = 0; i < kPiece; ++i) tile.get_four(piece * kPiece + i, col, pairs[0][i], pairs[1][i]);
  with_block(output, [&](auto block) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      largest[j] = pairs[j][0];
#pragma unroll
      for (int i = 1; i < kPiece; ++i) largest[j] = largest[j].larger_magnitudes(pairs[j][i]);
      largest[j] = largest_in_lanes<block.value / kPiece>(largest[j]);
    }
    if (col >= window.cols) return;
    uint32_t scales[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const LocalScale<block.value> local(fabsf(largest[j / 2][j % 2]));
      Piece values;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) values[i] = pairs[j / 2][i][j % 2];
      const uint64_t at = (first_column + j) * kPiecesPerRow + piece;
      // A streaming store, which leaves L2 to the rows that are still being read.
      __stcs(reinterpret_cast<uint4*>(output.data) + at,
             encode_as<DType::kE4M3>(values, local.scale.inverse));
      if (block.value < kTile && piece % 2 == 0) local.store(output, at / 2);
      scales[j] = local.scale.bits;
    }
    // One store, since L2 counts requests as much as bytes.
    if (block.value == kTile && piece == 0) {
      static_cast<uint4*>(output.scales)[first_column / 4] = {scales[0], scales[1], scales[2],
                                                              scales[3]};
    }
  });
}

}  // namespace sgmm
