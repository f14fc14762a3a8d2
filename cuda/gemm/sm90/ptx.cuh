// Hopper's barriers and asynchronous copies, on 32-bit shared-memory addresses.
#pragma once

#include <cuda.h>

#include "common/async_copy.cuh"

namespace sgmm::sm90 {

// The same place in the shared memory of block `rank` of the cluster.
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

// Until its writes can be read.
__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kCount>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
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

  __device__ void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank))
                 : "memory");
  }

  // The phase then ends only once copies have delivered `bytes`.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_expecting_in_block(int bytes, int rank) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                     cluster_address(this, rank)),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's `copy_async` calls have landed.
  __device__ void arrive_after_copies() {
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

__device__ inline void send_to_block(void* shared, int4 words, Barrier& landed, int rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(cluster_address(shared, rank)),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(cluster_address(&landed, rank))
      : "memory");
}

// Both addresses and `bytes` are multiples of 16.
__device__ inline void load_bytes(void* shared, const void* global, int bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(landed.address())
      : "memory");
}

// What is read only once should be the first to leave L2.
enum class Reuse { kLikely, kNone };

template <Reuse kReuse = Reuse::kLikely>
__device__ void load_box(void* shared, const CUtensorMap& map, int3 at, Barrier& landed) {
  if constexpr (kReuse == Reuse::kNone) {
    asm volatile(
        "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_"
        "hint "
        "[%0], [%1, {%2, %3, %4}], [%5], policy;}" ::"r"(shared_address(shared)),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(landed.address())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(landed.address())
        : "memory");
  }
}

// Into L2, for one use.
__device__ inline void prefetch_box(const CUtensorMap& map, int3 at) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], policy;}" ::
          "l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z));
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Delivers the box, and signals `landed`, in each of the cluster's blocks.
template <int kBlocks>
__device__ void multicast_box(void* shared, const CUtensorMap& map, int3 at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(landed.address()),
      "h"(uint16_t{(1 << kBlocks) - 1})
      : "memory");
}

__device__ inline void store_box(const CUtensorMap& map, int3 at, const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(shared))
      : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until at most `kPending` of this thread's committed stores still read shared memory.
template <int kPending>
__device__ void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Makes ordinary shared-memory writes visible to the copy engine and the tensor cores.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void store_matrices(void* shared, uint4 pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared)),
               "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
               : "memory");
}

}  // namespace sgmm::sm90
