// A ring of shared-memory slots that one warp fills and others read.
#pragma once

#include "gemm/sm90/ptx.cuh"

namespace sgmm::sm90 {

// One warp's place in a ring.
template <int kSlots>
struct Cursor {
  int slot = 0;
  uint32_t lap = 0;

  __device__ void advance() {
    if (++slot == kSlots) {
      slot = 0;
      lap ^= 1;
    }
  }
};

template <int kSlots>
struct Ring {
  Barrier filled[kSlots];
  Barrier freed[kSlots];

  __device__ void init(int writers, int readers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(writers);
      freed[slot].init(readers);
    }
  }

  __device__ void wait_filled(Cursor<kSlots> at) { filled[at.slot].wait(at.lap); }

  // A new barrier counts as having just ended the lap before the first.
  __device__ void wait_freed(Cursor<kSlots> at) { freed[at.slot].wait(at.lap ^ 1); }

  // For a whole warp, which counts as one reader.
  __device__ void release(int slot) {
    __syncwarp();
    if (elect_one()) freed[slot].arrive();
  }

  // The same, where the first `kBlocks` blocks of the cluster write the slot.
  template <int kBlocks>
  __device__ void release_to(int slot) {
    __syncwarp();
    if (!elect_one()) return;
#pragma unroll
    for (int rank = 0; rank < kBlocks; ++rank) freed[slot].arrive_in_block(rank);
  }
};

}  // namespace sgmm::sm90
