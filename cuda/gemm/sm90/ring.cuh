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

  // The same, where both blocks of a cluster write the slot.
  __device__ void release_to_pair(int slot) {
    __syncwarp();
    if (!elect_one()) return;
    freed[slot].arrive();
    freed[slot].arrive_in_block(~blockIdx.x & 1);
  }

  // The same, where the first block of a cluster writes the slot.
  __device__ void release_to_first(int slot) {
    __syncwarp();
    if (elect_one()) freed[slot].arrive_in_block(0);
  }
};

}  // namespace sgmm::sm90
