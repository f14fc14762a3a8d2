// The FP8 main loop. Hopper's FP8 accumulator is short, so each 128-deep partial sum is scaled and
// added into float32 registers, by one warpgroup while the tensor cores serve another.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

// What one scale of `b` covers. Where `b` has scales, `a` has one for each row.
enum class Scaling { kNone, kTile, kColumn };

enum { xNoCopy = 1, xNoLds = 2, xUnroll = 4, xLate = 8, xRs = 16, xPrefetch = 32 };

template <class Shape_, class Instruction_, Scaling kScaling, int kX = 0, int kHeld = 0>
class PromotingLoop {
  static constexpr int kSlots = 2;
  static constexpr bool kScaled = kScaling != Scaling::kNone;
  // Steps whose scales travel together. Eight scales of a row are a whole sector of memory.
  static constexpr int kChunk = kScaling == Scaling::kColumn ? 4 : 8;

 public:
  using Shape = Shape_;
  using Instruction = Instruction_;
  using OperandStages = Stages<Shape, Instruction>;
  using Sums = typename Shape::Sums;
  using Partial = typename Instruction::Op::CRegisters;
  static constexpr int kParts = sizeof(Sums) / sizeof(Partial), kCount = sizeof(Partial) / 4;
  using Position = Cursor<kSlots>;

  __device__ void init() { ring_.init(32, Shape::kWarps); }

  __device__ void load_scales(const Product& product, const Tile& tile, Position& at) {
    if constexpr (!kScaled) return;
    const int steps = ceil_div(tile.depth, OperandStages::kDepth);
    const int cols = min(product.b.rows - tile.col, Shape::kCols);
    for (int first = 0; first < steps; first += kChunk, at.advance()) {
      const int step = first + lane_index() % kChunk;
      Step& scales = chunks_[at.slot][lane_index() % kChunk];
      ring_.wait_freed(at);
      if (step < steps && (!(kX & xNoCopy) || (first < 16 && tile.row == 0))) {
        copy_lines<Shape::kRows>(product, product.a.scales, tile, step, 0, {tile.row, tile.rows},
                                 scales.a, row_place);
        if constexpr (kScaling == Scaling::kTile) {
          copy_lines<4>(product, product.b.scales, tile, step, tile.group,
                        {tile.col / 128, ceil_div(cols, 128)}, scales.b, [](int x) { return x; });
        } else {
          copy_lines<Shape::kCols>(product, product.b.scales, tile, step, tile.group,
                                   {tile.col, cols}, scales.b, col_place);
        }
      }
      ring_.filled[at.slot].arrive_after_copies();
    }
  }

  __device__ static void load_a(uint32_t (&a)[4][4], const uint8_t* slab, int warp) {
    const int row = warp % 4 * 16 + lane_index() % 16;
    const uint32_t base = shared_address(slab) + row * 128;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a[i][0]), "=r"(a[i][1]), "=r"(a[i][2]), "=r"(a[i][3])
                   : "r"(base + 16 * ((2 * i + lane_index() / 16) ^ row % 8))
                   : "memory");
    }
  }

  template <int kLive>
  __device__ void run(Sums (&sums)[Shape::kSlabsEach], OperandStages& stages,
                      const typename OperandStages::Buffers* buffers, int steps, int warp,
                      typename OperandStages::Position& at, Position& scales_at) {
    uint32_t a[4][4];
    if ((kX & xPrefetch) && kLive && steps > 0) {
      stages.wait(at);
      load_a(a, buffers[at.slot].a[Shape::slab_of(warp, 0)], warp);
    }
    for (int left = steps; left > 0; left -= kChunk) {
      const Step* scales = chunks_[scales_at.slot];
      if constexpr (kScaled) ring_.wait_filled(scales_at);
#pragma unroll 1
      for (int step = min(left, kChunk); step > 0; --step, ++scales, at.advance()) {
        if (!(kX & xPrefetch) || !kLive) stages.wait(at);
        if constexpr (kLive == 0) stages.release(at.slot);
        float4 held[kHeld + 1];
        float2 rows{1.f, 1.f};
        float tile_scales[2] = {1.f, 1.f};
#pragma unroll
        for (int own = 0; own < kLive; ++own) {
          if ((kX & xRs) && !(kX & xPrefetch))
            load_a(a, buffers[at.slot].a[Shape::slab_of(warp, own)], warp);
#pragma unroll
          for (int part = 0; part < kParts; ++part) {
            Partial partial;
            cute::warpgroup_arrive();
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              const uint64_t b = describe<false>(buffers[at.slot].b[part * kCount / 32], i);
              if constexpr (kX & xRs) {
                mma<typename Instruction::Op>(partial, i > 0, a[i][0], a[i][1], a[i][2], a[i][3], b);
              } else {
                mma<typename Instruction::Op>(
                    partial, i > 0, describe<false>(buffers[at.slot].a[Shape::slab_of(warp, own)], i), b);
              }
            }
            cute::warpgroup_commit_batch();
            if constexpr (kX & xNoLds) {
              rows = {__int_as_float(0x3f800000 + step + lane_index()), __int_as_float(0x3f800000 + own + left + lane_index())};
            } else if constexpr (kScaled) {
              if (part == 0) rows = reinterpret_cast<const float2*>(scales->a + Shape::first_row(warp, own))[lane_index() / 4];
              if (kScaling == Scaling::kTile && own == 0 && part == 0) {
                tile_scales[0] = scales->b[0];
                if (kParts > 1) tile_scales[1] = scales->b[1];
              }
            }
            if (own == 0) {
#pragma unroll
              for (int i = 0; i < kHeld; ++i) held[i] = four_cols(*scales, i);
            }
            cute::warpgroup_wait<0>();
            pin(partial);
            if (own == kLive - 1 && part == kParts - 1) {
              stages.release(at.slot);
              if ((kX & xPrefetch) && (step > 1 || left > kChunk)) {
                auto next = at;
                next.advance();
                stages.wait(next);
                load_a(a, buffers[next.slot].a[Shape::slab_of(warp, 0)], warp);
              }
            }
            float2 both{rows.x * tile_scales[part], rows.y * tile_scales[part]};
#pragma unroll
            for (int first = 0; first < kCount; first += 8) {
              float4 four{1.f, 1.f, 1.f, 1.f};
              if constexpr (kScaling == Scaling::kColumn) {
                four = first / 8 < kHeld ? held[first / 8] : four_cols(*scales, (part * kCount + first) / 8);
              }
              const float cols[] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
#pragma unroll
              for (int i = 0; i < 8; ++i) {
                float& sum = sums[own][part * kCount + first + i];
                sum = fmaf(partial[first + i], (i / 2 % 2 ? both.y : both.x) * cols[i], sum);
              }
            }
            pin(sums[own]);
          }
        }
      }
      if constexpr (kScaled) {
        ring_.release(scales_at.slot);
        scales_at.advance();
      }
    }
  }

 private:
  // The length of `b` also staggers the banks of successive steps.
  struct alignas(16) Step {
    float a[Shape::kRows];
    float b[kScaling == Scaling::kColumn ? Shape::kCols + 8 : 4];
  };

  __device__ static float4 four_cols(const Step& scales, int index) {
    return reinterpret_cast<const float4*>(scales.b + 16 * index)[lane_index() % 4];
  }

  // Scales are placed so that a thread's two rows, and each four of its columns, are neighbours.
  // Both only move bits, so the place of a sum of separate bits is the sum of their places.
  __device__ static int row_place(int row) { return row & ~15 | (row & 7) * 2 | (row & 8) / 8; }
  __device__ static int col_place(int col) { return col & ~14 | (col & 6) * 2 | (col & 8) / 4; }

  template <int kMost, class Place>
  __device__ static void copy_lines(const Product& product, const BlockScales& scales,
                                    const Tile& tile, int step, int member, Span lines,
                                    float* target, Place place) {
    constexpr int kLinesAtOnce = 32 / kChunk, kBatch = kX & xUnroll ? 64 : 16;
    if (product.ragged == Ragged::kContraction) {
      member = first_tile(tile.group, tile.depth_start) + step;
      step = 0;
    }
    const int own = lane_index() / kChunk, stride = kLinesAtOnce * scales.cols;
    const float* source = static_cast<const float*>(scales.values) + step +
                          (int64_t{member} * scales.rows + lines.start + own) * scales.cols;
    target += place(own);
#pragma unroll 1
    for (int left = lines.size - own; left > 0; left -= kBatch, target += kBatch) {
#pragma unroll
      for (int line = 0; line < (kMost < kBatch ? kMost : kBatch); line += kLinesAtOnce, source += stride) {
        if (line < left) copy_async(target + place(line), source);
      }
    }
  }

  Step chunks_[kSlots][kScaled ? kChunk : 1];
  Ring<kSlots> ring_;
};

}  // namespace sgmm::sm90
