// The epilogue of the kernels that swap A and B. Their accumulator is the transposed tile: its rows
// are the result's columns, and its columns are tokens.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/sm90/scheduler.cuh"

namespace sgmm::sm90 {

// Applies group scales and bias, and stores the tile. A lane's two rows of `acc` must be the
// result's columns `col` and `col + 1`, or with `reversed` the other way round.
template <int kCount>
__device__ void store_swapped(float (&acc)[kCount], const Gemm& gemm, const Tile& tile, int col,
                              bool reversed) {
  if (col >= gemm.out_pitch) return;
  const float2 group_scales = pair_or(gemm.b.group_scale, tile.group, col, gemm.b.rows, 1.f);
  const float2 biases = pair_or(gemm.bias, tile.group, col, gemm.b.rows, 0.f);
  const int row = tile.row + lane_index() % 4 * 2, rows = tile.row + tile.rows - row;
  // These loads get a loop of their own, where they overlap. Between the stores' branches they
  // could not.
  if (const GroupVector& scales = gemm.a.group_scale; scales.values) {
    const float* token_scales = scales.at(tile.group, row);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int token = i / 2 * 8 + i % 2;
      const float scale = token < rows ? __ldg(token_scales + token * scales.row_stride) : 1.f;
      acc[i / 2 * 4 + i % 2] *= scale;
      acc[i / 2 * 4 + i % 2 + 2] *= scale;
    }
  }
  const int64_t first = (int64_t{row} * gemm.out_pitch + col) / 2;
  float results[kCount / 2][2];
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    const float upper = acc[i / 2 * 4 + i % 2], lower = acc[i / 2 * 4 + i % 2 + 2];
    results[i][0] = fmaf(reversed ? lower : upper, group_scales.x, biases.x);
    results[i][1] = fmaf(reversed ? upper : lower, group_scales.y, biases.y);
  }
  with_plain_format(gemm.out_dtype, [&](auto type) {
    using Pair = Vec2<type.value>;
    const auto for_each_token = [&](auto use) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const int token = i / 2 * 8 + i % 2;
        use(results[i], token < rows,
            static_cast<Pair*>(gemm.out) + first + int64_t{token} * (gemm.out_pitch / 2));
      }
    };
    // All loads of the old results come first. A store between two of them would serialise them.
    if (gemm.accumulate) {
      for_each_token([](float (&result)[2], bool exists, const Pair* target) {
        const Pair existing = exists ? *target : Pair{};
        result[0] += existing[0], result[1] += existing[1];
      });
    }
    for_each_token([](float (&result)[2], bool exists, Pair* target) {
      if (exists) *target = Pair::round(result);
    });
  });
}

// A lane holds rows g and g + 8, but `store_swapped` needs neighbours. So the lanes of rows g and
// g + 1, for even g, trade: one ends with g and g + 1, and the other with g + 8 and g + 9.
// Returns this lane's first row.
template <int kCount>
__device__ int pair_up_rows(float (&acc)[kCount]) {
  const int row = lane_index() / 4;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    float &upper = acc[i / 2 * 4 + i % 2], &lower = acc[i / 2 * 4 + i % 2 + 2];
    const float traded = __shfl_xor_sync(kWholeWarp, row % 2 ? upper : lower, 4);
    upper = row % 2 ? traded : upper;
    lower = row % 2 ? lower : traded;
  }
  return row % 2 ? row + 7 : row;
}

}  // namespace sgmm::sm90
