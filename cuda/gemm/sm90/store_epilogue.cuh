// Turns a tile's sums into results: outer scales, bias, rounding and the store.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class Shape>
class Epilogue {
 public:
  using Sums = typename Shape::Sums;
  static constexpr int kWarpRows = 16, kBoxCols = kBoxWidthBytes / 2;

  // Each warp stages its own rows, so no warp waits for another, and the copy engine drains them
  // during the next tile.
  using Staged = uint8_t[Shape::kCols / kBoxCols][kWarpRows][kBoxWidthBytes];
  struct Buffers {
    Staged staged[Shape::kWarps][Shape::kSlabsEach];
  };

  static CUtensorMap map_out(const Product& product) {
    if (product.out_dtype == DType::kF32) return {};
    const int64_t pitch = product.out_pitch;
    return map_boxes(product.out, product.out_dtype, {pitch, product.out_rows(), 1}, {pitch, pitch},
                     kBoxWidthBytes, kWarpRows);
  }

  __device__ void init() { ring_.init(32, Shape::kWarps); }

  // For one warp.
  __device__ void load_terms(const Product& product, const Tile& tile, Cursor<1>& at) {
    if (!has_terms(product)) return;
    const int cols = min(product.b.rows - tile.col, Shape::kCols);
    ring_.wait_freed(at);
    copy_lines(row_factors_, product.a.factor, tile.group, {tile.row, tile.rows});
    copy_lines(col_factors_, product.b.factor, tile.group, {tile.col, cols});
    copy_lines(bias_, product.bias, tile.group, {tile.col, cols});
    ring_.filled[0].arrive_after_copies();
    at.advance();
  }

  // A warp's staged slabs, which `send` has yet to hand to the copy engine.
  struct Unsent {
    int slabs, row, col;
  };

  // For each multiplying warp, once it has sent the previous tile.
  __device__ Unsent finish(Sums (&sums)[Shape::kSlabsEach], Buffers& buffers,
                           const Product& product, const Tile& tile, int warp, Cursor<1>& at) {
    if (has_terms(product)) {
      ring_.wait_filled(at);
#pragma unroll
      for (int own = 0; own < Shape::kSlabsEach; ++own) {
        apply_terms(sums[own], product, Shape::first_row(warp, own));
      }
      ring_.release(0);
    }
    at.advance();
    const int live_rows = uniform(tile.col < product.b.rows ? tile.rows : 0);
    Unsent unsent{0, uniform(tile.out_row) + Shape::first_row(warp, 0), uniform(tile.col)};
    // A box cannot stop short at the end of a group, and float32 would need twice the staging.
    const int boxed_rows = product.out_dtype == DType::kF32 ? 0 : live_rows;
#pragma unroll
    for (int own = 0; own < Shape::kSlabsEach; ++own) {
      unsent.slabs += Shape::first_row(warp, own) + kWarpRows <= boxed_rows;
    }
    drain();
    with_result_type(product.out_dtype, [&](auto type) {
#pragma unroll
      for (int own = 0; own < Shape::kSlabsEach; ++own) {
        const Span rows{unsent.row + Shape::first_row(0, own),
                        live_rows - Shape::first_row(warp, own)};
        if (own < unsent.slabs) {
          stage<type.value>(sums[own], buffers.staged[warp][own]);
        } else if (rows.size > 0) {
          store_masked<type.value>(sums[own], product, rows, unsent.col);
        }
      }
    });
    __syncwarp();
    return unsent;
  }

  // Its fence takes hundreds of cycles, so it is best called while the tensor cores are busy.
  __device__ static void send(Unsent unsent, const Buffers& buffers, const CUtensorMap& out,
                              int warp) {
    if (unsent.slabs == 0) return;
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) {
#pragma unroll
      for (int own = 0; own < Shape::kSlabsEach; ++own) {
        if (own > 0 && own == unsent.slabs) break;
#pragma unroll
        for (int box = 0; box < Shape::kCols / kBoxCols; ++box) {
          store_box(out, {unsent.col + box * kBoxCols, unsent.row + Shape::first_row(0, own), 0},
                    buffers.staged[warp][own][box]);
        }
      }
      commit_stores();
    }
    __syncwarp();
  }

  // Until this warp's staging buffers are free.
  __device__ static void drain() {
    wait_for_stores<0>();
    __syncwarp();
  }

 private:
  __device__ static bool has_terms(const Product& product) {
    return product.a.factor.values || product.b.factor.values || product.bias.values;
  }

  __device__ static void copy_lines(float* shared, const LineValues& source, int group,
                                    Span lines) {
    if (!source.values) return;
#pragma unroll 1
    for (int line = lane_index(); line < lines.size; line += 32) {
      copy_async(shared + line, source.at(group, lines.start + line));
    }
  }

  __device__ void apply_terms(Sums& sums, const Product& product, int first_row) const {
    const int row = first_row + lane_index() / 4, col = lane_index() % 4 * 2;
    if (product.a.factor.values) {
      const float factors[] = {row_factors_[row], row_factors_[row + 8]};
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; ++i) sums[i] *= factors[i / 2 % 2];
    }
    if (product.b.factor.values) {
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; ++i) sums[i] *= col_factors_[col + i / 4 * 8 + i % 2];
    }
    if (product.bias.values) {
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; ++i) sums[i] += bias_[col + i / 4 * 8 + i % 2];
    }
  }

  template <DType kOut>
  __device__ static void stage(const Sums& sums, Staged& staged) {
    if constexpr (kOut != DType::kF32) {
      const int line = lane_index() % 16;
#pragma unroll
      for (int i = 0; i < Shape::kCols / 2; i += 8) {
        const auto pair = [&](int at) { return narrow_pair<kOut>(sums[i + at], sums[i + at + 1]); };
        const int chunk = (i / 4 % 8 + lane_index() / 16) ^ line % 8;
        store_matrices(&staged[i / 32][line][16 * chunk], {pair(0), pair(2), pair(4), pair(6)});
      }
    }
  }

  template <DType kOut>
  __device__ static void store_masked(const Sums& sums, const Product& product, Span rows,
                                      int col) {
    const int cols = product.out_pitch - col;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane_index() / 4 + 8 * half;
      if (row >= rows.size) break;
      const int64_t first =
          int64_t{rows.start + row} * product.out_pitch + col + lane_index() % 4 * 2;
      void* pairs = static_cast<uint8_t*>(product.out) + first * (bits_of(kOut) / 8);
#pragma unroll
      for (int eight = 0; eight < Shape::kCols / 8; ++eight) {
        if (8 * eight >= cols) break;
        store_pair<kOut>(pairs, 4 * eight,
                         {sums[4 * eight + 2 * half], sums[4 * eight + 2 * half + 1]});
      }
    }
  }

  alignas(8) float row_factors_[Shape::kRows], col_factors_[Shape::kCols], bias_[Shape::kCols];
  Ring<1> ring_;
};

}  // namespace sgmm::sm90
