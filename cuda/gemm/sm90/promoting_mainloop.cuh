// The FP8 main loop. Hopper's FP8 accumulator is short, so each 128-deep partial sum is scaled and
// added into float32 registers, by one warpgroup while the tensor cores serve another.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class Shape_, class Instruction, Scaling kScaling>
class PromotingLoop {
 public:
  using Shape = Shape_;
  using OperandStages = Stages<Shape, Instruction, kScaling>;

  // Calls `meanwhile` once, if it can while its first products run.
  template <int kLive, class Work>
  __device__ static void run(typename Shape::Sums (&sums)[Shape::kSlabsEach], OperandStages& stages,
                             const typename OperandStages::Buffers* buffers, const Tile& tile,
                             int warp, typename OperandStages::Position& at, Work meanwhile) {
    const typename Scales::Skew skew = Scales::skew_of(tile);
    const auto step = [&](auto first) {
      stages.wait(at);
      typename Scales::Columns columns;
#pragma unroll
      for (int own = 0; own < kLive; ++own) {
        float2 rows;
        const auto read_scales = [&] {
          rows = stages.scales(at.slot).rows(Shape::first_row(warp, own), skew);
          if (own == 0) columns = stages.scales(at.slot).columns(skew);
        };
        if (kReadingFirst) read_scales();
        typename Shape::Sums partial;
        cute::warpgroup_arrive();
        OperandStages::start(partial, false, buffers, at.slot, Shape::slab_of(warp, own));
        cute::warpgroup_commit_batch();
        if (!kReadingFirst) read_scales();
        if (first.value && own == 0) meanwhile();
        cute::warpgroup_wait<0>();
        pin(partial);
        if (own == kLive - 1) stages.release(at.slot);
        promote<first.value>(sums[own], partial, rows, columns);
      }
      if (kLive == 0) stages.release(at.slot);
      at.advance();
    };
    int steps = OperandStages::steps_of(tile);
    if (kLive > 0 && steps > 0) {
      step(std::true_type());
      --steps;
    } else {
      meanwhile();
    }
#pragma unroll 1
    for (; steps > 0; --steps) step(std::false_type());
  }

 private:
  using Scales = typename OperandStages::Scales;
  // Reads queue behind a warp's products, where many would delay its promotion.
  static constexpr bool kReadingFirst = kScaling == Scaling::kColumn;

  template <bool kFirst>
  __device__ static void promote(typename Shape::Sums& sums, const typename Shape::Sums& partial,
                                 float2 rows, const typename Scales::Columns& columns) {
#pragma unroll
    for (int i = 0; i < Shape::kCols / 2; ++i) {
      const float scale = (i / 2 % 2 ? rows.y : rows.x) * columns[i / 4 * 2 + i % 2];
      sums[i] = kFirst ? partial[i] * scale : fmaf(partial[i], scale, sums[i]);
    }
    pin(sums);
  }
};

}  // namespace sgmm::sm90
