// A pipeline of shared-memory stages that producer warps fill and consumer warps read.
#pragma once

#include "pipeline/barrier.cuh"

namespace sgmm::sm90 {

// True in one lane of the warp.
__device__ inline bool elect_one() { return ptx::elect_sync(0xffffffff); }

// One warp's place in a pipeline.
template <int kStages>
struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  __device__ PipelineState next() const {
    PipelineState copy = *this;
    copy.advance();
    return copy;
  }
};

template <int kStages>
struct Pipeline {
  Barrier full[kStages];
  Barrier empty[kStages];

  // `peer_warps` counts the calls of `release_to_peer` in the cluster's other CTA.
  __device__ void init(int producer_arrivals, int consumer_warps, int peer_warps = 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producer_arrivals);
      empty[stage].init(32 * consumer_warps + peer_warps);
    }
  }

  __device__ void wait_full(PipelineState<kStages> at) { full[at.stage].wait(at.phase); }

  // A new barrier counts as having just ended the phase before the first.
  __device__ void wait_empty(PipelineState<kStages> at) { empty[at.stage].wait(at.phase ^ 1); }

  // For every lane of a reading warp. That is as fast as electing one, and racecheck can follow it,
  // whereas it does not let one lane's arrival stand for its warp.
  __device__ void release(int stage) { empty[stage].arrive(); }

  // The same, where the peer CTA multicasts what only the tensor cores read.
  __device__ void release_to_peer(int stage) {
    release(stage);
    if (elect_one()) empty[stage].arrive_in_cta(~blockIdx.x & 1);
  }

  // The same, where the cluster's leader CTA writes the stage.
  __device__ void release_to_leader(int stage) { empty[stage].arrive_in_cta(0); }
};

}  // namespace sgmm::sm90
