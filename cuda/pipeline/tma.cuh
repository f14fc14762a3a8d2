// TMA loads and stores, and bulk copies.
#pragma once

#include <cuda.h>

#include "pipeline/barrier.cuh"

namespace sgmm::sm90 {

// Both addresses and `bytes` are multiples of 16.
__device__ inline void bulk_load(void* shared, const void* global, int bytes, Barrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(full.address())
      : "memory");
}

// Copies to the same place in CTA `rank` of the cluster, and signals that CTA's `full`.
__device__ inline void bulk_copy_to_cta(void* shared, int bytes, Barrier& full, int rank) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(cluster_address(shared, rank)),
      "r"(shared_address(shared)), "r"(bytes), "r"(cluster_address(&full, rank))
      : "memory");
}

// What is read only once should be the first to leave L2.
enum class Reuse { kLikely, kNone };

template <Reuse kReuse = Reuse::kLikely>
__device__ void tma_load(void* shared, const CUtensorMap& map, int3 at, Barrier& full) {
  if constexpr (kReuse == Reuse::kNone) {
    asm volatile(
        "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_"
        "hint "
        "[%0], [%1, {%2, %3, %4}], [%5], policy;}" ::"r"(shared_address(shared)),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address())
        : "memory");
  }
}

// Into L2, for one use.
__device__ inline void tma_prefetch(const CUtensorMap& map, int3 at) {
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
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(full.address()),
      "h"(uint16_t{(1 << kClusterSize) - 1})
      : "memory");
}

__device__ inline void tma_store(const CUtensorMap& map, int3 at, const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(shared))
      : "memory");
}

__device__ inline void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until at most `kPending` of this thread's committed stores still read shared memory.
template <int kPending>
__device__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Makes ordinary shared-memory writes visible to TMA and the tensor cores.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace sgmm::sm90
