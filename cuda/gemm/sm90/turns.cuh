// Makes a block's warpgroups take turns, in a circle.
//
// Instructions that start together also finish together, and would leave the tensor cores idle.
#pragma once

namespace sgmm::sm90 {

template <int kWarpgroups>
struct Turns {
  // Once, before the first turn.
  __device__ static void begin(int warp) {
    if (warp / 4 == kWarpgroups - 1) pass(warp);
  }

  __device__ static void take(int warp) {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory");
  }

  __device__ static void pass(int warp) {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (warp / 4 + 1) % kWarpgroups) : "memory");
  }

  // Once, after the last turn, so that no barrier is left half full.
  __device__ static void end(int warp) {
    if (warp / 4 == 0) take(warp);
  }
};

}  // namespace sgmm::sm90
