// The grid of the mma.sync GEMMs, in which each CTA has one tile.
#pragma once

#include "common/groups.cuh"
#include "gemm/problem.h"

namespace sgmm::sm80 {

constexpr int kThreads = 256, kTileRows = 128;

// The part of an operand that one tile multiplies.
struct Panel {
  int matrix;
  Span rows;
  Span ks;  // its range of K; a tiled operand continues it in the matrices that follow
};

struct Tile {
  int group, out_row;
  Panel a, b;
};

template <int kTileCols>
class Grid {
 public:
  explicit Grid(const Gemm& gemm)
      : row_tiles_(gemm.grouping == Grouping::kM
                       ? gemm.bounds.tiles()
                       : gemm.bounds.groups * ceil_div(gemm.a.rows, kTileRows)),
        col_tiles_(ceil_div(gemm.b.rows, kTileCols)) {}

  int64_t ctas() const { return int64_t{row_tiles_} * col_tiles_; }

  // Finds this CTA's tile, which may have no rows. CTAs are numbered down each column of a band of
  // rows, as in gemm/tile_order.cuh, so that those in flight share operands in L2.
  __device__ Tile locate(const Gemm& gemm) const {
    const int band_start = blockIdx.x / (kBand * col_tiles_) * kBand;
    const int height = min(kBand, row_tiles_ - band_start);
    const int in_band = blockIdx.x - band_start * col_tiles_;
    const int row_tile = band_start + in_band % height, col = in_band / height * kTileCols;
    const Span cols{col, min(gemm.b.rows - col, kTileCols)};
    if (gemm.grouping == Grouping::kM) {
      const RowTile found = find_row_tile(gemm.bounds, row_tile);
      const Span ks{0, gemm.a.k};
      return {found.group, found.rows.start, {0, found.rows, ks}, {found.group, cols, ks}};
    }
    const int per_group = ceil_div(gemm.a.rows, kTileRows);
    const int group = row_tile / per_group, row = row_tile % per_group * kTileRows;
    const Span span = span_of(gemm.bounds, group), rows{row, min(gemm.a.rows - row, kTileRows)};
    return {group, group * gemm.a.rows + row, contracted_panel(gemm.a, group, span, rows),
            contracted_panel(gemm.b, group, span, cols)};
  }

 private:
  static constexpr int kBand = 8 * kTileCols / kTileRows;

  __device__ static Panel contracted_panel(const Operand& operand, int group, Span span,
                                           Span rows) {
    if (operand.layout != Layout::kTiled) return {0, rows, span};
    return {first_tile(group, span.start), rows, {0, span.size}};
  }

  int row_tiles_, col_tiles_;
};

__device__ inline void zero_dead_rows(const Gemm& gemm) {
  constexpr int kZeroingCtas = 256;
  if (gemm.grouping == Grouping::kM && gemm.zero_padding && blockIdx.x < kZeroingCtas) {
    fill_dead_rows(gemm.bounds, gemm.out, bytes_of(gemm.out_dtype, gemm.out_pitch), 0,
                   warp_among_ctas(kZeroingCtas));
  }
}

}  // namespace sgmm::sm80
