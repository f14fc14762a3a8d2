// The float32 block scales that travel with one stage of FP8 operands.
#pragma once

#include "gemm/sm90/persistent.cuh"

namespace sgmm::sm90 {

// What one scale of `b` covers. Where `b` has scales, `a` has one for each row.
enum class Scaling { kNone, kWholeTile, kColumn };

template <class Shape, Scaling kScaling>
class alignas(16) StageScales {
  static_assert(Shape::kCols == 128, "a tile is as wide as a block of scales");
  static constexpr bool kByColumn = kScaling == Scaling::kColumn;

 public:
  static constexpr bool kPresent = kScaling != Scaling::kNone;

  // Copies start and end on multiples of four scales, so a tile's first may lie a few places in.
  struct Skew {
    int a, b;
  };

  // The scales of one lane's columns, in order.
  struct Columns {
    float values[kByColumn ? Shape::kCols / 4 : 1];

    __device__ float operator[](int index) const { return values[kByColumn ? index : 0]; }
  };

  // Where a tile's scales are, step after step.
  class Source {
   public:
    __device__ Source(const Params& params, const Tile& tile)
        : a_(params.scales.a, params.gemm, tile, 0, {tile.row, tile.rows}),
          b_(params.scales.b, params.gemm, tile, tile.group, b_rows(params.gemm, tile)) {}

    // For one thread.
    __device__ void load(StageScales& target, Barrier& full, const Params& params, int step) const {
      full.arrive_expect_tx(a_.bytes + b_.bytes);
      bulk_load(target.a_, a_.first + int64_t{step} * params.scales.a.pitch, a_.bytes, full);
      bulk_load(target.b_, b_.first + int64_t{step} * params.scales.b.pitch, b_.bytes, full);
    }

   private:
    struct Run {
      const float* first;
      int bytes;

      __device__ Run(const StepScales& scales, const Gemm& gemm, const Tile& tile, int64_t matrix,
                     Span rows)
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

    Run a_, b_;
  };

  __device__ static Skew skew_of(const Tile& tile) {
    return {uniform(tile.row % 4), kByColumn ? 0 : uniform(tile.col / Shape::kCols % 4)};
  }

  // Of a lane's two rows among the 16 from `first_row`.
  __device__ float2 rows(int first_row, Skew skew) const {
    const float* own = a_ + skew.a + first_row + lane_index() / 4;
    return kPresent ? float2{own[0], own[8]} : float2{1.f, 1.f};
  }

  __device__ Columns columns(Skew skew) const {
    Columns result{kScaling == Scaling::kWholeTile ? b_[skew.b] : 1.f};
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
