// Carries the float32 block scales of both operands to the FP8 main loop, a few steps at a time.
#pragma once

#include "gemm/sm90/scheduler.cuh"

namespace sgmm::sm90 {

// What one scale of `b` covers. Where `b` has scales, `a` has one for each row.
enum class Scaling { kNone, kWholeTile, kColumn };

template <class Shape, Scaling kScaling>
class ScaleRing {
  static_assert(Shape::kCols == 128, "a tile is as wide as a block of scales");
  static constexpr int kSlots = 2, kStepDepth = 128;
  static constexpr bool kScaled = kScaling != Scaling::kNone;
  static constexpr bool kByColumn = kScaling == Scaling::kColumn;

 public:
  // Eight scales of a row are a whole sector of memory; column scales leave room only for four.
  static constexpr int kChunk = kByColumn ? 4 : 8;
  using Position = Cursor<kSlots>;

  // The scales of one lane's columns, in order.
  struct Columns {
    float values[kByColumn ? Shape::kCols / 4 : 1];

    __device__ float operator[](int index) const { return values[kByColumn ? index : 0]; }
  };

  // The length of `b` also staggers the banks of successive steps.
  struct alignas(16) Step {
    float a[Shape::kRows];
    float b[kByColumn ? Shape::kCols + 8 : 4];

    // Of a lane's two rows among the 16 from `first_row`.
    __device__ float2 rows(int first_row) const {
      return kScaled ? reinterpret_cast<const float2*>(a + first_row)[lane_index() / 4]
                     : float2{1.f, 1.f};
    }

    __device__ Columns columns() const {
      Columns result{kScaled && !kByColumn ? b[0] : 1.f};
      if constexpr (kByColumn) {
#pragma unroll
        for (int i = 0; i < Shape::kCols / 16; ++i) {
          const float4 four = reinterpret_cast<const float4*>(b + 16 * i)[lane_index() % 4];
          memcpy(result.values + 4 * i, &four, sizeof(four));
        }
      }
      return result;
    }
  };

  __device__ void init() { ring_.init(32, Shape::kWarps); }

  // For one warp. Scales of rows and columns outside the tile stay stale, and are never stored.
  __device__ void load(const Product& product, const Tile& tile, Position& at) {
    const int steps = ceil_div(tile.depth, kStepDepth);
    const int cols = min(product.b.rows - tile.col, Shape::kCols);
    const Span b_lines = kByColumn ? Span{tile.col, cols} : Span{tile.col / Shape::kCols, cols > 0};
    for (int first = 0; first < steps; first += kChunk, at.advance()) {
      const int step = first + lane_index() % kChunk;
      Step& target = chunks_[at.slot][lane_index() % kChunk];
      ring_.wait_freed(at);
      if (step < steps) {
        copy_lines(target.a, row_place, product, product.a.scales, tile, step, 0,
                   {tile.row, tile.rows});
        copy_lines(target.b, col_place, product, product.b.scales, tile, step, tile.group, b_lines);
      }
      ring_.filled[at.slot].arrive_after_copies();
    }
  }

  __device__ const Step* wait(Position at) {
    if constexpr (kScaled) ring_.wait_filled(at);
    return chunks_[at.slot];
  }

  __device__ void release(Position& at) {
    if constexpr (!kScaled) return;
    ring_.release(at.slot);
    at.advance();
  }

 private:
  // A lane's two rows, and each four of its columns, become neighbours. Both only move bits, so the
  // place of a sum of separate bits is the sum of their places.
  __device__ static int row_place(int row) { return row & ~15 | (row & 7) * 2 | (row & 8) / 8; }
  __device__ static int col_place(int col) { return col & ~14 | (col & 6) * 2 | (col & 8) / 4; }

  // Longer bursts of copies hold up the tensor cores, which share their way to shared memory.
  template <class Place>
  __device__ static void copy_lines(float* target, Place place, const Product& product,
                                    const BlockScales& scales, const Tile& tile, int step,
                                    int member, Span lines) {
    constexpr int kLinesAtOnce = 32 / kChunk, kBurst = 16;
    if (product.ragged == Ragged::kContraction) {
      member = first_tile(tile.group, tile.depth_start) + step;
      step = 0;
    }
    const int own = lane_index() / kChunk, stride = kLinesAtOnce * scales.cols;
    const float* source = static_cast<const float*>(scales.values) + step +
                          (int64_t{member} * scales.rows + lines.start + own) * scales.cols;
    target += place(own);
#pragma unroll 1
    for (int left = lines.size - own; left > 0; left -= kBurst, target += kBurst) {
#pragma unroll
      for (int line = 0; line < kBurst; line += kLinesAtOnce, source += stride) {
        if (line < left) copy_async(target + place(line), source);
      }
    }
  }

  Step chunks_[kSlots][kScaled ? kChunk : 1];
  Ring<kSlots> ring_;
};

}  // namespace sgmm::sm90
