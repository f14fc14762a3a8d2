// The mainloop that leaves the whole sum over K to the tensor cores' own accumulator.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class OperandStages_>
struct DirectMainloop {
  using OperandStages = OperandStages_;
  using Shape = typename OperandStages::Shape;

  // Accumulates one tile, and calls `meanwhile` once. One stage's wgmmas stay in flight while the
  // next stage's start.
  template <int kLive, class Work>
  __device__ static void run(typename Shape::Accumulator (&acc)[Shape::kSlabsEach],
                             OperandStages& stages, const typename OperandStages::Buffers* buffers,
                             const Tile& tile, int warp, typename OperandStages::Position& at,
                             Work meanwhile) {
    const int steps = OperandStages::steps_of(tile);
    int previous_stage = 0;
#pragma unroll
    for (int own = 0; own < kLive; ++own) fence_operands(acc[own]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      stages.wait(at);
      if constexpr (kLive > 0) {
        cute::warpgroup_arrive();
#pragma unroll
        for (int own = 0; own < kLive; ++own) {
          OperandStages::start(acc[own], true, buffers, at.stage, Shape::slab_of(warp, own));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
      }
      step > 0 ? stages.release(previous_stage) : meanwhile();
      previous_stage = at.stage;
    }
    if constexpr (kLive > 0) cute::warpgroup_wait<0>();
#pragma unroll
    for (int own = 0; own < kLive; ++own) fence_operands(acc[own]);
    steps > 0 ? stages.release(previous_stage) : meanwhile();
  }
};

}  // namespace sgmm::sm90
