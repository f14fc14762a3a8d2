// The main loop that leaves the whole contraction to the tensor cores' own accumulator.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace sgmm::sm90 {

template <class Shape_, class Instruction_>
class DirectLoop {
 public:
  using Shape = Shape_;
  using Instruction = Instruction_;
  using OperandStages = Stages<Shape, Instruction>;

  // It has no scales.
  struct Position {};
  __device__ void init() {}
  __device__ void load_scales(const Product&, const Tile&, Position&) {}

  // One stage's products stay in flight while the next stage's start.
  template <int kLive>
  __device__ void run(typename Shape::Sums (&sums)[Shape::kSlabsEach], OperandStages& stages,
                      const typename OperandStages::Buffers* buffers, int steps, int warp,
                      typename OperandStages::Position& at, Position&) {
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
      if (step > 0) stages.release(previous_slot);
      previous_slot = at.slot;
    }
    if constexpr (kLive > 0) cute::warpgroup_wait<0>();
#pragma unroll
    for (int own = 0; own < kLive; ++own) pin(sums[own]);
    if (steps > 0) stages.release(previous_slot);
  }
};

}  // namespace sgmm::sm90
