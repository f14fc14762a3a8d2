// The mainloop that leaves the whole sum over K to the tensor cores' own accumulator.
#pragma once

#include "gemm/sm90/stages.cuh"
#include "pipeline/named_barriers.cuh"

namespace sgmm::sm90 {

template <class OperandStages_>
struct DirectMainloop {
  using OperandStages = OperandStages_;
  using Shape = typename OperandStages::Shape;

  // Accumulates this warpgroup's live slabs of one tile. One stage's wgmmas stay in flight while
  // the next stage's start. It calls `overlapped_work` once, if possible while the first wgmmas
  // run.
  template <int kLiveSlabs, class Work>
  __device__ static void run(typename Shape::Accumulator (&acc)[Shape::kSlabsEach],
                             OperandStages& stages, const typename OperandStages::Buffers* buffers,
                             const Tile& tile, int warp, typename OperandStages::State& state,
                             Work overlapped_work) {
    const int steps = OperandStages::steps_of(tile);
    int previous_stage = 0;
#pragma unroll
    for (int own_slab = 0; own_slab < kLiveSlabs; ++own_slab) fence_operands(acc[own_slab]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, state.advance()) {
      // Holding a stage while the next is late would delay the loads further. All four warps must
      // agree on that, since they wait for their wgmmas with one instruction.
      const bool starves = step > 0 && any_in_warpgroup(!stages.has_arrived(state), warp / 4);
      if (starves) {
        if constexpr (kLiveSlabs > 0) cute::warpgroup_wait<0>();
        stages.release(previous_stage);
      }
      if (starves || step == 0) stages.wait(state);
      if constexpr (kLiveSlabs > 0) {
        cute::warpgroup_arrive();
#pragma unroll
        for (int own_slab = 0; own_slab < kLiveSlabs; ++own_slab) {
          OperandStages::start(acc[own_slab], true, buffers, state.stage,
                               Shape::slab_of(warp, own_slab));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
      }
      if (!starves) step > 0 ? stages.release(previous_stage) : overlapped_work();
      previous_stage = state.stage;
    }
    if constexpr (kLiveSlabs > 0) cute::warpgroup_wait<0>();
#pragma unroll
    for (int own_slab = 0; own_slab < kLiveSlabs; ++own_slab) fence_operands(acc[own_slab]);
    steps > 0 ? stages.release(previous_stage) : overlapped_work();
  }
};

}  // namespace sgmm::sm90
