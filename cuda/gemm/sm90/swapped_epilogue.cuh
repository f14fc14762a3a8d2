// The epilogue of kernels that multiply weights by tokens, and so hold the transposed tile.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/sm90/scheduler.cuh"

namespace sgmm::sm90 {

// A lane's two rows of `sums` must be the result's columns `col` and `col + 1`, or with `reversed`
// the other way round. Its columns are tokens.
template <int kCount>
__device__ void store_transposed(const float (&sums)[kCount], const Product& product,
                                 const Tile& tile, int col, bool reversed) {
  if (col >= product.out_pitch) return;
  const float2 factors = pair_or(product.b.factor, tile.group, col, product.b.rows, 1.f);
  const float2 biases = pair_or(product.bias, tile.group, col, product.b.rows, 0.f);
  const int row = tile.row + lane_index() % 4 * 2, rows = tile.row + tile.rows - row;
  const float* row_factors =
      product.a.factor.values ? product.a.factor.at(tile.group, row) : nullptr;
  const int64_t first = (int64_t{row} * product.out_pitch + col) / 2;
  with_result_type(product.out_dtype, [&](auto type) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int token = i / 2 * 8 + i % 2;
      const float upper = sums[i / 2 * 4 + i % 2], lower = sums[i / 2 * 4 + i % 2 + 2];
      const float2 pair = reversed ? float2{lower, upper} : float2{upper, lower};
      const float factor = row_factors && token < rows
                               ? __ldg(row_factors + token * product.a.factor.line_stride)
                               : 1.f;
      if (token >= rows) continue;
      store_pair<type.value>(
          product.out, first + int64_t{token} * (product.out_pitch / 2),
          {fmaf(pair.x * factor, factors.x, biases.x), fmaf(pair.y * factor, factors.y, biases.y)});
    }
  });
}

}  // namespace sgmm::sm90
