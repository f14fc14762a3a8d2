// The quantized formats that the kernels are compiled for.
#pragma once

#include "gemm/problem.h"

namespace sgmm {

// Calls `use<element, scale dtype, shortest block along K>()`, and returns whether `operand` has
// such a format. FP8 without scales counts as blocks of 128.
template <class Use>
bool with_stored_format(const Operand& operand, Use use) {
  using enum DType;
  const BlockScales& scales = operand.scales;
  const auto pick = [&]<DType kElement, DType kScale, int kBlockK>() {
    const bool has_block = scales.block_k == kBlockK ||
                           (kElement == kS4 && (scales.block_k == 64 || scales.block_k == 128));
    const bool matches = operand.dtype == kElement &&
                         (scales.present() ? scales.dtype == kScale && has_block : kBlockK == 128);
    if (matches) use.template operator()<kElement, kScale, kBlockK>();
    return matches;
  };
#define SGMM_PICK(...) pick.template operator()<__VA_ARGS__>()
  return SGMM_PICK(kE4M3, kF32, 128) || SGMM_PICK(kE5M2, kF32, 128) ||
         SGMM_PICK(kE4M3, kE8M0, 32) || SGMM_PICK(kE5M2, kE8M0, 32) ||
         SGMM_PICK(kE2M1, kE8M0, 32) || SGMM_PICK(kE2M1, kE4M3, 16) || SGMM_PICK(kS4, kBF16, 32) ||
         SGMM_PICK(kS4, kF16, 32) || SGMM_PICK(kS4, kF32, 32);
#undef SGMM_PICK
}

// Whether Hopper's converters take these elements with these scales. Scales of more than 8 bits
// make them round each weight. Outside dgrad they do that for INT4 alone, as its makers do.
__host__ __device__ constexpr bool converts_to_bfloat16(DType element, DType scale, bool in_dgrad) {
  using enum DType;
  if (element == kS4) return scale == kBF16 || (in_dgrad && (scale == kF16 || scale == kF32));
  return scale == kE8M0 || (element == kE2M1 && scale == kE4M3) || (in_dgrad && scale == kF32);
}

}  // namespace sgmm
