// The FP8 mainloop. Each partial sum over 128 of K is scaled and promoted into float32 registers,
// since Hopper's FP8 accumulator is short. One warpgroup promotes while the tensor cores serve
// another.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class OperandStages_>
class PromotingMainloop {
 public:
  using OperandStages = OperandStages_;
  using Shape = typename OperandStages::Shape;

  // Accumulates one tile, and calls `meanwhile` once, if it can while its first wgmmas run.
  template <int kLive, class Work>
  __device__ static void run(typename Shape::Accumulator (&acc)[Shape::kSlabsEach],
                             OperandStages& stages, const typename OperandStages::Buffers* buffers,
                             const Tile& tile, int warp, typename OperandStages::Position& at,
                             Work meanwhile) {
    const typename Scales::Skew skew = Scales::skew_of(tile);
    const auto step = [&](auto first) {
      stages.wait(at);
      typename Scales::Columns columns;
#pragma unroll
      for (int own = 0; own < kLive; ++own) {
        float2 rows;
        const auto read_scales = [&] {
          rows = stages.scales(at.stage).rows(Shape::first_row(warp, own), skew);
          if (own == 0) columns = stages.scales(at.stage).columns(skew);
        };
        if (kReadingFirst) read_scales();
        typename Shape::Accumulator partial;
        cute::warpgroup_arrive();
        OperandStages::start(partial, false, buffers, at.stage, Shape::slab_of(warp, own));
        cute::warpgroup_commit_batch();
        if (!kReadingFirst) read_scales();
        if (first.value && own == 0) meanwhile();
        cute::warpgroup_wait<0>();
        fence_operands(partial);
        if (own == kLive - 1) stages.release(at.stage);
        promote<first.value>(acc[own], partial, rows, columns);
      }
      if (kLive == 0) stages.release(at.stage);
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
  // Shared-memory reads queue behind a warp's wgmmas, where many would delay its promotion.
  static constexpr bool kReadingFirst = OperandStages::kScaling == Scaling::kColumn;

  template <bool kFirst>
  __device__ static void promote(typename Shape::Accumulator& acc,
                                 const typename Shape::Accumulator& partial, float2 rows,
                                 const typename Scales::Columns& columns) {
#pragma unroll
    for (int i = 0; i < Shape::kCols / 2; ++i) {
      const float scale = (i / 2 % 2 ? rows.y : rows.x) * columns[i / 4 * 2 + i % 2];
      acc[i] = kFirst ? partial[i] * scale : fmaf(partial[i], scale, acc[i]);
    }
    fence_operands(acc);
  }
};

}  // namespace sgmm::sm90
