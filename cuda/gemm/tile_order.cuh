// The order in which a persistent kernel visits the tiles of a GEMM.
#pragma once

#include "common/groups.cuh"
#include "gemm/problem.h"

namespace sgmm {

// The part of the result that one CTA computes at a time. It never spans two groups.
struct alignas(16) Tile {
  int group;
  int row;   // the first row in `a`
  int rows;  // 0 once the work has run out
  int col;
  int out_row;
  int k_start;  // in a K-grouped GEMM, the group's first row
  int k;
  int passes;  // how often K is traversed: once for each pair of planes
};

// Maps a tile's index to its position. Tiles are numbered group by group. A warp holds a window of
// 32 groups, one in each lane, with the prefix sums of their tile counts. The window only moves
// forward, so no table of tiles is needed.
template <int kRows, int kCols>
class TileOrder {
 public:
  __device__ explicit TileOrder(const Gemm& gemm)
      : TileOrder(gemm, ceil_div(gemm.tiled_cols(), kCols)) {}

  // Visits only the first `col_tiles` columns of tiles.
  __device__ TileOrder(const Gemm& gemm, int col_tiles) : gemm_(gemm), col_tiles_(col_tiles) {
    load_window(0, 0);
  }

  // Starts over with other `col_tiles`, once the tiles have run out. Returns how many there were.
  __device__ int restart(int col_tiles) {
    const int count = __shfl_sync(kWholeWarp, tiles_end_, 31);
    col_tiles_ = col_tiles;
    load_window(0, 0);
    return count;
  }

  // The whole warp must call it, and `index` must not decrease from call to call.
  __device__ Tile locate(int index) {
    unsigned later;
    while (!(later = __ballot_sync(kWholeWarp, index < tiles_end_))) {
      if (window_ + 32 >= gemm_.bounds.groups) return {};
      load_window(window_ + 32, __shfl_sync(kWholeWarp, tiles_end_, 31));
    }
    const int owner = __ffs(later) - 1;
    const Span span{__shfl_sync(kWholeWarp, span_.start, owner),
                    __shfl_sync(kWholeWarp, span_.size, owner)};
    const int tiles_begin = __shfl_sync(kWholeWarp, tiles_end_, owner) - tile_count(span);
    return tile_in_group(window_ + owner, span, index - tiles_begin);
  }

 private:
  __device__ bool m_grouped() const { return gemm_.grouping == Grouping::kM; }

  __device__ Span rows_of(Span span) const { return m_grouped() ? span : Span{0, gemm_.a.rows}; }

  __device__ int tile_count(Span span) const {
    return ceil_div(rows_of(span).size, kRows) * col_tiles_;
  }

  __device__ void load_window(int window, int tiles_before) {
    const bool exists = window + lane_index() < gemm_.bounds.groups;
    window_ = window;
    span_ = exists ? span_of(gemm_.bounds, window + lane_index()) : Span{};
    tiles_end_ = scan_in_warp(exists ? tile_count(span_) : 0) + tiles_before;
  }

  // Within a group, tiles are numbered down each column of a band of rows, one band after another.
  // A band's part of `a` then stays in L2 while `b` streams past. A band is also tall enough that
  // the tiles in flight form a rough square. With bands of two rows of tiles:
  //   0  2  4
  //   1  3  5
  //   6  8 10
  //   7  9 11
  __device__ Tile tile_in_group(int group, Span span, int index) const {
    constexpr int kBandBits = 8 * (12 << 20), kMinBand = 2048 / kRows;
    const Span rows = rows_of(span);
    const int k = m_grouped() ? gemm_.a.k : span.size;
    const int row_tiles = ceil_div(rows.size, kRows);
    const int fitting = kBandBits / kRows / bits_of(gemm_.a.dtype) / max(k, 1);
    const int wanted = max(fitting, kMinBand);
    const int band = ceil_div(row_tiles, max((row_tiles + wanted / 2) / wanted, 1));
    const int band_start = index / (band * col_tiles_) * band;
    const int height = min(band, row_tiles - band_start);
    const int in_band = index - band_start * col_tiles_;
    const int row = rows.start + (band_start + in_band % height) * kRows;
    return {group,
            row,
            min(rows.end() - row, kRows),
            in_band / height * kCols,
            m_grouped() ? row : group * gemm_.a.rows + row,
            m_grouped() ? 0 : span.start,
            k,
            gemm_.plane_pairs.count};
  }

  const Gemm& gemm_;
  int col_tiles_;
  int window_;
  Span span_;
  int tiles_end_;
};

}  // namespace sgmm
