// The float32 block scales that travel with one stage of FP8 operands.
#pragma once

#include "gemm/sm90/persistent.cuh"

namespace sgmm::sm90 {

// What one scale of `b` covers in a step: all of the tile's columns, or one. If `b` has scales, `a`
// has one for each row.
enum class Scaling { kNone, kWholeTile, kColumn };

template <class Shape, Scaling kScaling>
class alignas(16) StageScales {
  static_assert(Shape::kCols == 128, "a tile is as wide as a block of scales");
  static constexpr bool kByColumn = kScaling == Scaling::kColumn;

 public:
  static constexpr bool kPresent = kScaling != Scaling::kNone;

  // A bulk copy starts on a multiple of four scales, so a tile's first scale may be up to three
  // entries into the buffer. A tile that starts at row 6 copies from row 4, and has an offset of 2.
  struct Offsets {
    int a, b;
  };

  // The scales of one lane's columns, in order.
  struct Columns {
    float values[kByColumn ? Shape::kCols / 4 : 1];

    __device__ float operator[](int index) const { return values[kByColumn ? index : 0]; }
  };

  // The addresses of a tile's scales in global memory.
  class Source {
   public:
    __device__ Source(const Params& params, const Tile& tile)
        : a_(params.scales.a, params.gemm, tile, 0, {tile.row, tile.rows}),
          b_(params.scales.b, params.gemm, tile, tile.group, b_rows(params.gemm, tile)) {}

    // Starts to copy one step's scales. One thread calls it.
    __device__ void load(StageScales& target, Barrier& full, const Params& params, int step) const {
      full.arrive_expect_tx(a_.bytes + b_.bytes);
      bulk_load(target.a_, a_.first + int64_t{step} * params.scales.a.pitch, a_.bytes, full);
      bulk_load(target.b_, b_.first + int64_t{step} * params.scales.b.pitch, b_.bytes, full);
    }

    // The same for weights whose scales are not in memory. `tile_scale` stands in for theirs.
    __device__ void load(StageScales& target, Barrier& full, const Params& params, int step,
                         const Tile& tile, float tile_scale) const {
      target.b_[tile.col / Shape::kCols % 4] = tile_scale;
      full.arrive_expect_tx(a_.bytes);
      bulk_load(target.a_, a_.first + int64_t{step} * params.scales.a.pitch, a_.bytes, full);
    }

   private:
    struct Segment {
      const float* first;
      int bytes;

      __device__ Segment(const StepScales& scales, const Gemm& gemm, const Tile& tile,
                         int64_t matrix, Span rows)
          : bytes(16 * ceil_div(rows.start % 4 + rows.size, 4)) {
        if (gemm.grouping == Grouping::kK) matrix = first_tile(tile.group, tile.k_start);
        first = scales.values + matrix * scales.steps * scales.pitch + (rows.start & ~3);
      }
    };

    // A cluster's second CTA may lie past the last column. It stores nothing, so any scales will
    // do.
    __device__ static Span b_rows(const Gemm& gemm, const Tile& tile) {
      const int col = tile.col < gemm.b.rows ? tile.col : 0;
      if (kByColumn) return {col, min(gemm.b.rows - col, Shape::kCols)};
      return {col / Shape::kCols, 1};
    }

    Segment a_, b_;
  };

  __device__ static Offsets offsets_of(const Tile& tile) {
    return {warp_uniform(tile.row % 4), kByColumn ? 0 : warp_uniform(tile.col / Shape::kCols % 4)};
  }

  // The scales of a lane's two rows among the 16 from `first_row`.
  __device__ float2 rows(int first_row, Offsets offsets) const {
    const float* first = a_ + offsets.a + first_row + lane_index() / 4;
    return kPresent ? float2{first[0], first[8]} : float2{1.f, 1.f};
  }

  __device__ Columns columns(Offsets offsets) const {
    Columns result{kScaling == Scaling::kWholeTile ? b_[offsets.b] : 1.f};
    if constexpr (kByColumn) {
#pragma unroll
      for (int i = 0; i < Shape::kCols / 8; ++i) {
        const float2 pair = reinterpret_cast<const float2*>(b_ + 8 * i)[lane_index() % 4];
        result.values[2 * i] = pair.x;
        result.values[2 * i + 1] = pair.y;
      }
    }
    return result;
  }

 private:
  float a_[kPresent ? Shape::kRows + 4 : 4];
  float b_[kByColumn ? Shape::kCols : 4];
};

}  // namespace sgmm::sm90
