// Copies from global to shared memory that pass through no register.
#pragma once

#include <cstdint>

namespace sgmm {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Reads the first `bytes` of an aligned piece of `kSize`, and fills the rest with zeros.
template <int kSize = 4>
__device__ void cp_async(void* shared, const void* global, int bytes = kSize) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)),
               "l"(global), "n"(kSize), "r"(bytes)
               : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace sgmm
