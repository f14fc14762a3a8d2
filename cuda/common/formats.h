// The number formats, and small integer helpers for host and device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace sgmm {

enum class DType : int32_t { kF32, kBF16, kF16, kE4M3, kE5M2, kE2M1, kE8M0, kS32 };

__host__ __device__ constexpr int bits_of(DType dtype) {
  switch (dtype) {
    case DType::kF32:
    case DType::kS32:
      return 32;
    case DType::kBF16:
    case DType::kF16:
      return 16;
    case DType::kE2M1:
      return 4;
    default:
      return 8;
  }
}

__host__ __device__ constexpr int64_t bytes_of(DType dtype, int64_t count) {
  return count * bits_of(dtype) >> 3;
}

constexpr bool is_fp8(DType dtype) { return dtype == DType::kE4M3 || dtype == DType::kE5M2; }

template <class T>
__host__ __device__ constexpr T ceil_div(T count, int divisor) {
  return (count + divisor - 1) / divisor;
}

}  // namespace sgmm
