// The FP8 main loop. Hopper's FP8 accumulator is short, so each 128-deep partial sum is scaled and
// added into float32 registers, by one warpgroup while the tensor cores serve another.
#pragma once

#include "gemm/sm90/scale_ring.cuh"
#include "gemm/sm90/stages.cuh"
#include "gemm/sm90/turns.cuh"

namespace sgmm::sm90 {

template <class Shape_, class Instruction_, Scaling kScaling>
class PromotingLoop {
  using Scales = ScaleRing<Shape_, kScaling>;
  using Step = typename Scales::Step;
  // Both pay only with three warpgroups, which have a slab each and registers to spare.
  static constexpr bool kTakingTurns = Shape_::kSlabsEach == 1, kProbing = kTakingTurns;

 public:
  using Shape = Shape_;
  using Instruction = Instruction_;
  using OperandStages = Stages<Shape, Instruction>;
  using Sums = typename Shape::Sums;
  using Position = typename Scales::Position;

  __device__ void init() { scales_.init(); }

  __device__ void load_scales(const Product& product, const Tile& tile, Position& at) {
    if constexpr (kScaling != Scaling::kNone) scales_.load(product, tile, at);
  }

  template <int kLive>
  __device__ void run(Sums (&sums)[Shape::kSlabsEach], OperandStages& stages,
                      const typename OperandStages::Buffers* buffers, int steps, int warp,
                      typename OperandStages::Position& at, Position& scales_at) {
    bool ready = false;
    for (int left = steps; left > 0; left -= Scales::kChunk) {
      const Step* step = scales_.wait(scales_at);
#pragma unroll 1
      for (int count = min(left, Scales::kChunk); count > 0; --count, ++step) {
        if (!ready) stages.wait(at);
        const int slot = at.slot;
        at.advance();
        if constexpr (kLive == 0) {
          stages.release(slot);
          in_turn(warp, [] {});
        }
        typename Scales::Columns columns;
#pragma unroll
        for (int own = 0; own < kLive; ++own) {
          Sums partial;
          in_turn(warp, [&] {
            cute::warpgroup_arrive();
            OperandStages::start(partial, false, buffers, slot, Shape::slab_of(warp, own));
            cute::warpgroup_commit_batch();
          });
          // All that can be is done while the products run.
          const float2 rows = step->rows(Shape::first_row(warp, own));
          if (own == 0) columns = step->columns();
          if (kProbing) ready = stages.ready(at);
          cute::warpgroup_wait<0>();
          pin(partial);
          if (own == kLive - 1) stages.release(slot);
          promote(sums[own], partial, rows, columns);
        }
      }
      scales_.release(scales_at);
    }
  }

 private:
  template <class Work>
  __device__ static void in_turn(int warp, Work work) {
    if constexpr (kTakingTurns) Turns<Shape::kWarpgroups>::take(warp);
    work();
    if constexpr (kTakingTurns) Turns<Shape::kWarpgroups>::pass(warp);
  }

  __device__ static void promote(Sums& sums, const Sums& partial, float2 rows,
                                 const typename Scales::Columns& columns) {
#pragma unroll
    for (int i = 0; i < Shape::kCols / 2; ++i) {
      const float scale = (i / 2 % 2 ? rows.y : rows.x) * columns[i / 4 * 2 + i % 2];
      sums[i] = fmaf(partial[i], scale, sums[i]);
    }
    pin(sums);
  }

  Scales scales_;
};

}  // namespace sgmm::sm90
