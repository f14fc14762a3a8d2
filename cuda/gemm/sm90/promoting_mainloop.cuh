// The FP8 mainloop. Hopper's FP8 tensor cores accumulate with fewer bits than float32 has. So they
// only sum 128 of K at a time, and that partial sum is promoted: multiplied by its block scales,
// and added to a float32 accumulator. One warpgroup promotes while the tensor cores serve another.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class OperandStages_>
class PromotingMainloop {
 public:
  using OperandStages = OperandStages_;
  using Shape = typename OperandStages::Shape;

  // Accumulates this warpgroup's live slabs of one tile. It calls `overlapped_work` once, if
  // possible while the first wgmmas run.
  template <int kLiveSlabs, class Work>
  __device__ static void run(typename Shape::Accumulator (&acc)[Shape::kSlabsEach],
                             OperandStages& stages, const typename OperandStages::Buffers* buffers,
                             const Tile& tile, int warp, typename OperandStages::State& state,
                             Work overlapped_work) {
    const typename Scales::Offsets offsets = Scales::offsets_of(tile);
    const auto step = [&](auto first) {
      stages.wait(state);
      typename Scales::Columns columns;
#pragma unroll
      for (int own_slab = 0; own_slab < kLiveSlabs; ++own_slab) {
        float2 rows;
        const auto read_scales = [&] {
          rows = stages.scales(state.stage).rows(Shape::first_row(warp, own_slab), offsets);
          if (own_slab == 0) columns = stages.scales(state.stage).columns(offsets);
        };
        if (kReadScalesFirst) read_scales();
        typename Shape::Accumulator partial;
        cute::warpgroup_arrive();
        OperandStages::start(partial, false, buffers, state.stage, Shape::slab_of(warp, own_slab));
        cute::warpgroup_commit_batch();
        if (!kReadScalesFirst) read_scales();
        if (first.value && own_slab == 0) overlapped_work();
        cute::warpgroup_wait<0>();
        fence_operands(partial);
        if (own_slab == kLiveSlabs - 1) stages.release(state.stage);
        promote<first.value>(acc[own_slab], partial, rows, columns);
      }
      if (kLiveSlabs == 0) stages.release(state.stage);
      state.advance();
    };
    int steps = OperandStages::steps_of(tile);
    if (kLiveSlabs > 0 && steps > 0) {
      step(std::true_type());
      --steps;
    } else {
      overlapped_work();
    }
#pragma unroll 1
    for (; steps > 0; --steps) step(std::false_type());
  }

 private:
  using Scales = typename OperandStages::Scales;
  // A warp's shared-memory reads queue behind its wgmmas. A scale for each column takes so many
  // reads that they would delay the promotion, so they go before the wgmmas.
  static constexpr bool kReadScalesFirst = OperandStages::kScaling == Scaling::kColumn;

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
