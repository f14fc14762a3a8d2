// Warpgroup matrix products. CuTe supplies the instructions and their operand lists.
//
// Of a 64 x N accumulator, warp w of the warpgroup holds rows 16w to 16w + 15. Entry i of a lane is
// at row lane / 4 + 8 * (i / 2 % 2) of those, column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "pipeline/cp_async.cuh"

namespace sgmm::sm90 {

namespace gmma = cute::SM90::GMMA;

// A slab is the 64 rows of one instruction; a box holds 128 bytes of each, or of 64 depths.
constexpr int kSlabRows = 64;
constexpr int kBoxWidthBytes = 128;
constexpr int kBoxBytes = kSlabRows * kBoxWidthBytes;
constexpr int kStepsPerBox = 4;

// Describes the 128-byte swizzled boxes `skipped` boxes past `shared`, from instruction `step` of
// their depth on. With a fixed `shared`, only a multiply-add is left for the main loop.
template <bool kKFirst>
__device__ uint64_t describe(const void* shared, int skipped, int step) {
  constexpr uint32_t kSwizzle128 = 1u << 30, kEightLines = 8 * kBoxWidthBytes;
  constexpr uint32_t kStepBytes = kKFirst ? 2 * kEightLines : 32;
  constexpr uint32_t kNextBox = kKFirst ? kBoxBytes / 16 : 1;
  const uint32_t start = (shared_address(shared) & 0x3ffff) / 16 | kNextBox << 16;
  return uint64_t{kSwizzle128 | kEightLines / 16} << 32 |
         (start + skipped * (kBoxBytes / 16) + step * kStepBytes / 16);
}

template <class Op, size_t... kIndex, class... Inputs>
__device__ void expand_mma(float* sums, bool accumulate, std::index_sequence<kIndex...>,
                           Inputs... inputs) {
  Op::fma(inputs..., sums[kIndex]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Starts one instruction. `inputs` are two descriptors, or four registers and a descriptor.
template <class Op, int kCount, class... Inputs>
__device__ void mma(float (&sums)[kCount], bool accumulate, Inputs... inputs) {
  static_assert(sizeof(sums) == sizeof(typename Op::CRegisters));
  expand_mma<Op>(sums, accumulate, std::make_index_sequence<kCount>(), inputs...);
}

// Keeps the compiler from moving uses of `sums` across the start or end of a batch.
template <int kCount>
__device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) cute::warpgroup_fence_operand(sum);
}

}  // namespace sgmm::sm90
