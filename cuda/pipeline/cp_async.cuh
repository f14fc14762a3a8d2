// cp.async: asynchronous copies from global to shared memory. CuTe's wrappers have other L2 hints,
// and its waits do not keep the compiler from moving shared-memory reads across them.
#pragma once

#include <cstdint>

namespace sgmm {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Copies `kSize` aligned bytes. Only the first `bytes` of them are read, and the rest become zeros.
template <int kSize = 4>
__device__ void cp_async(void* shared, const void* global, int bytes = kSize) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)),
               "l"(global), "n"(kSize), "r"(bytes)
               : "memory");
}

// Copies 16 bytes of row `row`, bypassing L1, or writes zeros if `row >= rows`. L2 fetches 256
// bytes around them. The address is computed inside the asm, or the compiler would keep one for
// each row in registers.
__device__ inline void cp_async_row(uint32_t shared, const void* first_row, unsigned row_bytes,
                                    unsigned row, unsigned rows) {
  asm volatile(
      "{.reg .pred absent; .reg .b64 source; setp.ge.u32 absent, %3, %4; mad.wide.u32 source, %3, "
      "%2, %1; "
      "cp.async.cg.shared.global.L2::256B [%0], [source], 16, absent;}" ::"r"(shared),
      "l"(first_row), "r"(row_bytes), "r"(row), "r"(rows)
      : "memory");
}

// Copies 16 bytes, bypassing L1, or writes zeros unless `present`. L2 fetches 256 bytes around
// them. The copy has no eviction hint, because ptxas 13.2 can emit an illegal instruction for one.
__device__ inline void cp_async_16(void* shared, const void* global, bool present) {
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0; "
      "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, absent;}" ::"r"(shared_address(shared)),
      "l"(global), "r"(int(present))
      : "memory");
}

// `bytes` is a multiple of 16. Before Hopper, this does nothing.
__device__ inline void prefetch_to_l2(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed groups of copies are still in flight.
template <int kPending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace sgmm
