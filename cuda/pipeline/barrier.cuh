// mbarriers, and signalling between the CTAs of a cluster.
#pragma once

#include <cuda/ptx>

#include "pipeline/cp_async.cuh"

namespace sgmm::sm90 {

namespace ptx = cuda::ptx;

// The address of the same variable in CTA `rank` of the cluster. `__cluster_map_shared_rank` would
// put 64-bit arithmetic into the mainloops.
__device__ inline uint32_t cluster_address(const void* shared, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// The same as a pointer, for `cuda::ptx`.
template <class T>
__device__ T* in_cta(T* shared, int rank) {
  return static_cast<T*>(__cvta_shared_to_generic(cluster_address(shared, rank)));
}

__device__ inline void sync_cluster() {
  ptx::barrier_cluster_arrive();
  ptx::barrier_cluster_wait();
}

// An mbarrier. Its current phase ends when it has counted all its arrivals and all expected bytes.
struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) { ptx::mbarrier_init(&state, arrivals); }
  __device__ void arrive() { ptx::mbarrier_arrive(&state); }

  // Arrives, and makes the phase also wait until asynchronous copies have delivered `bytes`.
  __device__ void arrive_expect_tx(int bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state,
                                   bytes);
  }

  // These two arrive in another CTA of the cluster. `cuda::ptx` releases such an arrival only at
  // the cluster's scope, which costs a memory fence.
  __device__ void arrive_in_cta(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank))
                 : "memory");
  }

  __device__ void arrive_expect_tx_in_cta(int bytes, int rank) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     cluster_address(this, rank)),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's `cp_async` calls have landed. `cuda::ptx` leaves out the state
  // space here, which costs instructions.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Waits until the phase with this parity has ended. A build with SGMM_BOUNDED_WAITS traps after
  // about two seconds, so that a deadlock becomes an error.
  __device__ void wait(uint32_t parity) {
#ifdef SGMM_BOUNDED_WAITS
    for (const int64_t start = clock64(); !ptx::mbarrier_try_wait_parity(&state, parity);) {
      if (clock64() - start > (int64_t{1} << 32)) __trap();
    }
#else
    while (!ptx::mbarrier_try_wait_parity(&state, parity)) {
    }
#endif
  }
};

}  // namespace sgmm::sm90
