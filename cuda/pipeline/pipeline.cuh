// A ring of shared-memory slots that loading warps fill and others read.
#pragma once

#include "pipeline/barrier.cuh"
#include "pipeline/warp_roles.cuh"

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

  __device__ Cursor next() const {
    Cursor copy = *this;
    copy.advance();
    return copy;
  }
};

template <int kSlots>
struct Ring {
  Barrier filled[kSlots];
  Barrier freed[kSlots];

  // `writers` counts arrivals, and `warps_of_pair` the other block's calls of `release_to_pair`.
  __device__ void init(int writers, int reader_warps, int warps_of_pair = 0) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(writers);
      freed[slot].init(32 * reader_warps + warps_of_pair);
    }
  }

  __device__ void wait_filled(Cursor<kSlots> at) { filled[at.slot].wait(at.lap); }

  // A new barrier counts as having just ended the lap before the first.
  __device__ void wait_freed(Cursor<kSlots> at) { freed[at.slot].wait(at.lap ^ 1); }

  // For every lane of a reading warp. That is as fast as electing one, and racecheck can follow it,
  // whereas it does not let one lane's arrival stand for its warp.
  __device__ void release(int slot) { freed[slot].arrive(); }

  // The same, where the cluster's other block writes what only the tensor cores read.
  __device__ void release_to_pair(int slot) {
    release(slot);
    if (elect_one()) freed[slot].arrive_in_block(~blockIdx.x & 1);
  }

  // The same, where the first block of a cluster writes the slot.
  __device__ void release_to_first(int slot) { freed[slot].arrive_in_block(0); }
};

}  // namespace sgmm::sm90
