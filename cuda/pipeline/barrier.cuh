// mbarriers and cluster signalling, on 32-bit shared-memory addresses.
#pragma once

#include "pipeline/cp_async.cuh"

namespace sgmm::sm90 {

// The same place in the shared memory of CTA `rank` of the cluster.
__device__ inline uint32_t cluster_address(const void* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_in_cta(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank))
                 : "memory");
  }

  // The phase then ends only once copies have delivered `bytes`.
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_expect_tx_in_cta(int bytes, int rank) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     cluster_address(this, rank)),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's `cp_async` calls have landed.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  __device__ void wait(uint32_t parity) {
#ifdef SGMM_BOUNDED_WAITS
    for (const int64_t start = clock64(); !try_wait(parity);) {
      if (clock64() - start > (int64_t{1} << 32)) __trap();
    }
#else
    while (!try_wait(parity)) {
    }
#endif
  }

  __device__ uint32_t address() const { return shared_address(this); }

 private:
  __device__ bool try_wait(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p;}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  uint64_t state_;
};

__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void st_async_to_cta(void* shared, int4 words, Barrier& full, int rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(cluster_address(shared, rank)),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(cluster_address(&full, rank))
      : "memory");
}

}  // namespace sgmm::sm90
