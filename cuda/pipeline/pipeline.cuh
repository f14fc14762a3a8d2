// A pipeline of shared-memory stages that producer warps fill and consumer warps read.
#pragma once

#include "pipeline/barrier.cuh"

namespace sgmm::sm90 {

// True in one lane of the warp.
__device__ inline bool elect_one() { return ptx::elect_sync(0xffffffff); }

// The stage that a warp uses next, and the parity of its current pass through the ring of stages.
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

  __device__ void wait_full(PipelineState<kStages> state) { full[state.stage].wait(state.phase); }

  // A new barrier acts as if a phase of parity 1 had just ended, so each stage starts out empty.
  __device__ void wait_empty(PipelineState<kStages> state) {
    empty[state.stage].wait(state.phase ^ 1);
  }

  // Frees a stage. Every lane of a consumer warp must call it. That is as fast as electing one
  // lane, which compute-sanitizer's racecheck would not accept as standing for its warp.
  __device__ void release(int stage) { empty[stage].arrive(); }

  // Frees a stage in both CTAs of the cluster, for stages into which the other CTA multicasts. Only
  // the tensor cores read that data, so one lane's arrival there is enough.
  __device__ void release_to_peer(int stage) {
    release(stage);
    if (elect_one()) empty[stage].arrive_in_cta(~blockIdx.x & 1);
  }

  // Frees a stage that the cluster's first CTA, its leader, fills for all.
  __device__ void release_to_leader(int stage) { empty[stage].arrive_in_cta(0); }
};

}  // namespace sgmm::sm90
