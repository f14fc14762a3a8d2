// The number formats, and small integer helpers for host and device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <type_traits>

namespace sgmm {

// A switch over formats has no default, so that the compiler names each one that a new format
// needs.
enum class DType : int32_t { kF32, kBF16, kF16, kE4M3, kE5M2, kE2M1, kE8M0, kS32, kS4 };

// Ends a call that reached a case which its handler should have refused.
[[noreturn]] __host__ __device__ inline void unsupported() {
#ifdef __CUDA_ARCH__
  __trap();
  __builtin_unreachable();
#else
  throw std::invalid_argument("a kernel was given a format that it was not built for");
#endif
}

__host__ __device__ constexpr int bits_of(DType dtype) {
  switch (dtype) {
    case DType::kF32:
    case DType::kS32:
      return 32;
    case DType::kBF16:
    case DType::kF16:
      return 16;
    case DType::kE4M3:
    case DType::kE5M2:
    case DType::kE8M0:
      return 8;
    case DType::kE2M1:
    case DType::kS4:
      return 4;
  }
  __builtin_unreachable();
}

// Calls `use` with `dtype` as a compile-time constant. It must be one of `kFormats`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <DType... kFormats, class Use>
__host__ __device__ void with_format(DType dtype, Use use) {
  const bool found =
      ((dtype == kFormats && (use(std::integral_constant<DType, kFormats>()), true)) || ...);
  if (!found) unsupported();
}

// The same for the unquantized ("plain") formats: bfloat16, float16 and float32. The handlers admit
// no other, so it has no trap, which would cost an epilogue registers.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Use>
__host__ __device__ void with_plain_format(DType dtype, Use use) {
  switch (dtype) {
    case DType::kBF16:
      return use(std::integral_constant<DType, DType::kBF16>());
    case DType::kF16:
      return use(std::integral_constant<DType, DType::kF16>());
    case DType::kF32:
      return use(std::integral_constant<DType, DType::kF32>());
    case DType::kE4M3:
    case DType::kE5M2:
    case DType::kE2M1:
    case DType::kS4:
    case DType::kE8M0:
    case DType::kS32:
      break;
  }
  __builtin_unreachable();
}

template <class Use>
__host__ __device__ void with_fp8_format(DType dtype, Use use) {
  with_format<DType::kE4M3, DType::kE5M2>(dtype, use);
}

__host__ __device__ constexpr int64_t bytes_of(DType dtype, int64_t count) {
  return count * bits_of(dtype) >> 3;
}

__host__ __device__ constexpr bool is_fp8(DType dtype) {
  return dtype == DType::kE4M3 || dtype == DType::kE5M2;
}

template <class T>
__host__ __device__ constexpr T ceil_div(T count, int divisor) {
  return (count + divisor - 1) / divisor;
}

}  // namespace sgmm
