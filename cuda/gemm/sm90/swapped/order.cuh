// The order of the swapped GEMM's tiles.
#pragma once

#include "gemm/sm90/swapped/stages.cuh"
#include "gemm/tile_order.cuh"

namespace sgmm::sm90 {

// The tiles that have a second panel come first, for all groups. Those that have none follow. They
// take half as long, so the SMs end closer together, and memory stays busy for longer.
template <int kRows>
class WideTilesFirst {
 public:
  __device__ explicit WideTilesFirst(const Gemm& gemm)
      : gemm_(gemm), order_(gemm, wide_tiles(gemm)) {}

  // The whole warp must call it, and `index` must not decrease from call to call.
  __device__ Tile locate(int index) {
    while (true) {
      Tile tile = order_.locate(index - tiles_before_);
      tile.col += first_col_;
      if (tile.rows > 0 || first_col_ > 0 || wide_tiles(gemm_) == all_tiles(gemm_)) return tile;
      first_col_ = wide_tiles(gemm_) * kPanelCols;
      tiles_before_ = order_.restart(all_tiles(gemm_) - wide_tiles(gemm_));
    }
  }

 private:
  __device__ static int all_tiles(const Gemm& gemm) {
    return ceil_div(gemm.tiled_cols(), kPanelCols);
  }

  // Hidden rows are handed over when they are complete, so their tiles stay together.
  __device__ static int wide_tiles(const Gemm& gemm) {
    const int second_cols = gemm.b.rows - gemm.paired_cols;
    if (gemm.hidden.present() || second_cols <= 0) return all_tiles(gemm);
    return ceil_div(second_cols, kPanelCols);
  }

  const Gemm& gemm_;
  TileOrder<kRows, kPanelCols> order_;
  int tiles_before_ = 0, first_col_ = 0;
};

}  // namespace sgmm::sm90
