// Hopper's barriers and asynchronous copies, on 32-bit shared-memory addresses.
#pragma once

#include <cuda.h>

#include "pipeline/barrier.cuh"

namespace sgmm::sm90 {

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

}  // namespace sgmm::sm90
