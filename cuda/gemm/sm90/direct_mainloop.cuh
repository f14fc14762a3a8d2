// The main loop that leaves the whole contraction to the tensor cores' own accumulator.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class Shape_, class Instruction>
struct DirectLoop {
  using Shape = Shape_;
  using OperandStages = Stages<Shape, Instruction, Scaling::kNone>;

  // One stage's products stay in flight while the next stage's start. Calls `meanwhile` once.
  template <int kLive, class Work>
  __device__ static void run(typename Shape::Sums (&sums)[Shape::kSlabsEach], OperandStages& stages,
                             const typename OperandStages::Buffers* buffers, const Tile& tile,
                             int warp, typename OperandStages::Position& at, Work meanwhile) {
    const int steps = OperandStages::steps_of(tile);
    int previous_slot = 0;
#pragma unroll
    for (int own = 0; own < kLive; ++own) pin(sums[own]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      stages.wait(at);
      if constexpr (kLive > 0) {
        cute::warpgroup_arrive();
#pragma unroll
        for (int own = 0; own < kLive; ++own) {
          OperandStages::start(sums[own], true, buffers, at.slot, Shape::slab_of(warp, own));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
      }
      step > 0 ? stages.release(previous_slot) : meanwhile();
      previous_slot = at.slot;
    }
    if constexpr (kLive > 0) cute::warpgroup_wait<0>();
#pragma unroll
    for (int own = 0; own < kLive; ++own) pin(sums[own]);
    steps > 0 ? stages.release(previous_slot) : meanwhile();
  }
};

}  // namespace sgmm::sm90
