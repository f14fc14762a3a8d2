// The tiles of a GEMM whose weights are converted in shared memory.
//
// A cluster multiplies a panel of 256 columns, and each of its two CTAs takes 128. A last panel of
// at most 128 is narrow: a width of 2880 leaves 64. The second CTA would idle there, so both take
// those same columns, and each takes half of the tile's slabs.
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

  // Whether the two CTAs load the tile's rows together, by multicast. `tile` is one CTA's part, and
  // both must get the same answer. False in every narrow panel, even for a tile of one slab, which
  // is not split: the scheduler gives its idle second CTA `col == gemm.b.rows`.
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
