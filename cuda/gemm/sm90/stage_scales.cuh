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
        : a_(params.scales.a, params.product, tile, 0, {tile.row, tile.rows}),
          b_(params.scales.b, params.product, tile, tile.group, b_lines(params.product, tile)) {}

    // For one thread.
    __device__ void load(StageScales& target, Barrier& landed) const {
      landed.arrive_expecting(a_.bytes + b_.bytes);
      load_bytes(target.a_, a_.first, a_.bytes, landed);
      load_bytes(target.b_, b_.first, b_.bytes, landed);
    }

    __device__ void advance(const Params& params) {
      a_.first += params.scales.a.pitch;
      b_.first += params.scales.b.pitch;
    }

   private:
    struct Run {
      const float* first;
      int bytes;

      __device__ Run(const StepScales& scales, const Product& product, const Tile& tile,
                     int64_t member, Span lines)
          : bytes(16 * ceil_div(lines.start % 4 + lines.size, 4)) {
        if (product.ragged == Ragged::kContraction)
          member = first_tile(tile.group, tile.depth_start);
        first = scales.values + member * scales.steps * scales.pitch + (lines.start & ~3);
      }
    };

    // A cluster's second block may lie past the last column. It stores nothing, so any will do.
    __device__ static Span b_lines(const Product& product, const Tile& tile) {
      const int col = tile.col < product.b.rows ? tile.col : 0;
      if (kByColumn) return {col, min(product.b.rows - col, Shape::kCols)};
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
