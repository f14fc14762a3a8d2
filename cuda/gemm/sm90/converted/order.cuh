// The tiles of a GEMM whose weights are converted in shared memory.
//
// A cluster's two CTAs share a panel's columns. The last panel may be so narrow that the second CTA
// would have none: a width of 2880 leaves 64. Both then take those columns, and half of the slabs.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class Shape>
class PanelOrder : public TileOrder<Shape::kRows, 2 * Shape::kCols> {
  static_assert(Shape::kClusterSize == 2);

 public:
  using PanelOrder::TileOrder::TileOrder;

  __device__ static Tile part_of(const Gemm& gemm, Tile tile, int rank) {
    const int first_rows = ceil_div(tile.rows, 2 * kSlabRows) * kSlabRows;
    if (!is_narrow(gemm, tile.col) || tile.rows <= first_rows) {
      tile.col += rank * Shape::kCols;
      return tile;
    }
    tile.row += rank * first_rows;
    tile.out_row += rank * first_rows;
    tile.rows = rank == 0 ? first_rows : tile.rows - first_rows;
    return tile;
  }

  // Whether the CTAs multicast their rows, given either's part of a tile. In a narrow panel they do
  // not, even when a single slab cannot be split and the second CTA lies past the last column.
  __device__ static bool shares_rows(const Gemm& gemm, const Tile& tile) {
    const int col_in_half = tile.col - (tile.col < gemm.tiled_cols() ? 0 : gemm.tiled_cols());
    return tile.col < gemm.b.rows && !is_narrow(gemm, col_in_half & -2 * Shape::kCols);
  }

 private:
  __device__ static bool is_narrow(const Gemm& gemm, int first_col_of_panel) {
    return gemm.tiled_cols() - first_col_of_panel <= Shape::kCols;
  }
};

}  // namespace sgmm::sm90
