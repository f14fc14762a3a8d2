// wgmma, Hopper's warpgroup matrix multiply. CuTe supplies the instructions and their operand
// lists.
//
// Of a 64 x N accumulator, warp w of the warpgroup holds rows 16w to 16w + 15. Entry i of a lane is
// at row lane / 4 + 8 * (i / 2 % 2) of those, column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "common/warp.cuh"
#include "pipeline/cp_async.cuh"

namespace sgmm::sm90 {

namespace gmma = cute::SM90::GMMA;

// The FP8 wgmma of shape 64 x kN x 32, with both operands in shared memory.
template <DType kA, DType kB, int kN>
struct Fp8Wgmma;

#define SGMM_FP8_WGMMA(a, b, n)                           \
  template <>                                             \
  struct Fp8Wgmma<DType::k##a, DType::k##b, n> {          \
    using Op = gmma::MMA_64x##n##x32_F32##a##b##_SS_TN<>; \
  };
#define SGMM_FP8_WGMMAS(a, b) \
  SGMM_FP8_WGMMA(a, b, 16)    \
  SGMM_FP8_WGMMA(a, b, 32) SGMM_FP8_WGMMA(a, b, 64) SGMM_FP8_WGMMA(a, b, 128)
SGMM_FP8_WGMMAS(E4M3, E4M3)
SGMM_FP8_WGMMAS(E4M3, E5M2)
SGMM_FP8_WGMMAS(E5M2, E4M3)
SGMM_FP8_WGMMAS(E5M2, E5M2)
#undef SGMM_FP8_WGMMAS
#undef SGMM_FP8_WGMMA

// A slab is the 64 rows that one wgmma takes. A box is what one TMA copy brings of a slab: 128
// bytes of K for each of its rows, or, if the operand is MN-major, its 64 rows for each of 64
// values of K. A wgmma takes 32 bytes of K, so a box feeds four of them.
constexpr int kSlabRows = 64;
constexpr int kBoxWidthBytes = 128;
constexpr int kBoxBytes = kSlabRows * kBoxWidthBytes;
constexpr int kStepsPerBox = 4;

// The descriptor by which a wgmma finds an operand in shared memory. It points at wgmma number
// `step` within box number `box`, counted from `shared`. Boxes have the 128-byte swizzle. If
// `shared` is fixed, the mainloop needs only one multiply-add for each descriptor.
template <bool kMnMajor>
__device__ uint64_t smem_descriptor(const void* shared, int box, int step) {
  constexpr uint32_t kSwizzle128 = 1u << 30, kEightRows = 8 * kBoxWidthBytes;
  constexpr uint32_t kStepBytes = kMnMajor ? 2 * kEightRows : 32;
  constexpr uint32_t kNextBox = kMnMajor ? kBoxBytes / 16 : 1;
  const uint32_t start = (shared_address(shared) & 0x3ffff) / 16 | kNextBox << 16;
  return uint64_t{kSwizzle128 | kEightRows / 16} << 32 |
         (start + box * (kBoxBytes / 16) + step * kStepBytes / 16);
}

template <class Op, size_t... kIndex, class... Inputs>
__device__ void expand_mma(float* acc, bool accumulate, std::index_sequence<kIndex...>,
                           Inputs... inputs) {
  Op::fma(inputs..., acc[kIndex]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Issues one wgmma. `inputs` are two descriptors, or four registers and a descriptor.
template <class Op, int kCount, class... Inputs>
__device__ void mma(float (&acc)[kCount], bool accumulate, Inputs... inputs) {
  static_assert(sizeof(acc) == sizeof(typename Op::CRegisters));
  expand_mma<Op>(acc, accumulate, std::make_index_sequence<kCount>(), inputs...);
}

// Keeps the compiler from moving uses of `acc` across the start or end of a batch of wgmmas.
template <class Register, int kCount>
__device__ void fence_operands(Register (&acc)[kCount]) {
#pragma unroll
  for (Register& value : acc) cute::warpgroup_fence_operand(value);
}

// Stores 16 x 16 entries of an accumulator, rounded to 16 bits. Lane i gives the address of row
// i % 16, at column 8 * (i / 16). CuTe's version would add seconds to each file's compilation.
__device__ inline void stmatrix(void* shared, uint4 pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared)),
               "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
               : "memory");
}

// Stores the same entries transposed. Lane 8j + i gives the address of column 8 * (j / 2) + i, at
// row 8 * (j % 2).
__device__ inline void stmatrix_transposed(void* shared, uint4 pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared)),
               "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
               : "memory");
}

}  // namespace sgmm::sm90
