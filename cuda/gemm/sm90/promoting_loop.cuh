// The FP8 main loop. Hopper's FP8 accumulator is short, so each 128-deep partial sum is scaled and
// added into float32 registers, by one warpgroup while the tensor cores serve another.
#pragma once

#include "gemm/sm90/stages.cuh"
#include "gemm/sm90/turns.cuh"

namespace sgmm::sm90 {

template <class Shape_, class Instruction, Scaling kScaling>
class PromotingLoop {
 public:
  using Shape = Shape_;
  using OperandStages = Stages<Shape, Instruction, kScaling>;

  template <int kLive>
  __device__ static void run(typename Shape::Sums (&sums)[Shape::kSlabsEach], OperandStages& stages,
                             const typename OperandStages::Buffers* buffers, const Tile& tile,
                             int warp, typename OperandStages::Position& at) {
    const typename Scales::Skew skew = Scales::skew_of(tile);
    bool ready = false;
#pragma unroll 1
    for (int steps = OperandStages::steps_of(tile); steps > 0; --steps) {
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
        float2 rows;
        const auto read_scales = [&] {
          rows = stages.scales(slot).rows(Shape::first_row(warp, own), skew);
          if (own == 0) columns = stages.scales(slot).columns(skew);
        };
        if (kReadingFirst) read_scales();
        typename Shape::Sums partial;
        in_turn(warp, [&] {
          cute::warpgroup_arrive();
          OperandStages::start(partial, false, buffers, slot, Shape::slab_of(warp, own));
          cute::warpgroup_commit_batch();
        });
        if (!kReadingFirst) read_scales();
        if (kProbing) ready = stages.ready(at);
        cute::warpgroup_wait<0>();
        pin(partial);
        if (own == kLive - 1) stages.release(slot);
        promote(sums[own], partial, rows, columns);
      }
    }
  }

 private:
  using Scales = typename OperandStages::Scales;
  // Reads queue behind a warp's products, where many would delay its promotion.
  static constexpr bool kReadingFirst = kScaling == Scaling::kColumn;
  // Both pay only with three warpgroups, which have a slab each and registers to spare.
  static constexpr bool kTakingTurns = Shape::kSlabsEach == 1, kProbing = kTakingTurns;

  template <class Work>
  __device__ static void in_turn(int warp, Work work) {
    if constexpr (kTakingTurns) Turns<Shape::kWarpgroups>::take(warp);
    work();
    if constexpr (kTakingTurns) Turns<Shape::kWarpgroups>::pass(warp);
  }

  __device__ static void promote(typename Shape::Sums& sums, const typename Shape::Sums& partial,
                                 float2 rows, const typename Scales::Columns& columns) {
#pragma unroll
    for (int i = 0; i < Shape::kCols / 2; ++i) {
      const float scale = (i / 2 % 2 ? rows.y : rows.x) * columns[i / 4 * 2 + i % 2];
      sums[i] = fmaf(partial[i], scale, sums[i]);
    }
    pin(sums);
  }
};

}  // namespace sgmm::sm90
