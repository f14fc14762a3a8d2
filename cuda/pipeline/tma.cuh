// Copies by the tensor memory accelerator (TMA). A `tma_` function moves the box at coordinates
// `at` of a tensor map, and a `bulk_` function moves contiguous bytes. A copy into shared memory
// counts its bytes on the barrier `full`.
#pragma once

#include <cuda.h>

#include "pipeline/barrier.cuh"

namespace sgmm::sm90 {

// Both addresses and `bytes` are multiples of 16.
__device__ inline void bulk_load(void* shared, const void* global, int bytes, Barrier& full) {
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, shared, global, bytes, &full.state);
}

// Copies to the same address in CTA `rank` of the cluster, and signals that CTA's `full`.
__device__ inline void bulk_copy_to_cta(void* shared, int bytes, Barrier& full, int rank) {
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_shared, in_cta(shared, rank), shared, bytes,
                     in_cta(&full.state, rank));
}

__device__ inline void tma_load(void* shared, const CUtensorMap& map, int3 at, Barrier& full) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared, &map, {at.x, at.y, at.z},
                            &full.state);
}

// Loads data that is read only once, and so should be the first to leave L2. `cuda::ptx` has no
// cache hints, and no prefetches.
__device__ inline void tma_load_evict_first(void* shared, const CUtensorMap& map, int3 at,
                                            Barrier& full) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], policy;}" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&full))
      : "memory");
}

// Prefetches a box into L2.
__device__ inline void tma_prefetch(const CUtensorMap& map, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z));
}

__device__ inline void tma_prefetch_evict_first(const CUtensorMap& map, int3 at) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], policy;}" ::
          "l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z));
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Delivers the box, and signals `full`, in each of the cluster's CTAs.
template <int kClusterSize>
__device__ void tma_load_multicast(void* shared, const CUtensorMap& map, int3 at, Barrier& full) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, shared, &map, {at.x, at.y, at.z},
                            &full.state, uint16_t{(1 << kClusterSize) - 1});
}

__device__ inline void tma_store(const CUtensorMap& map, int3 at, const void* shared) {
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, {at.x, at.y, at.z}, shared);
}

// Makes ordinary shared-memory writes visible to TMA and the tensor cores.
__device__ inline void fence_async_proxy() { ptx::fence_proxy_async(ptx::space_shared); }

}  // namespace sgmm::sm90
